"""Issues of one newsletter, which share their sender and list but not their text."""

from nbmilter.demo.sample import compose_message

_TEXTS = (
    "Prune the roses before the buds open, and spread compost around each plant in March.",
    "Tomatoes need a sunny wall, deep pots and regular water throughout the summer months.",
    "Our seed catalogue has twelve new beans this year, with notes from growers in the north.",
)


def make_newsletter(number):
    headers = b"List-Id: <news.garden.example>\r\nList-Unsubscribe: <https://garden.example/u>\r\n"
    subject = f"Garden notes {number}"
    return headers + compose_message("news@garden.example", subject, _TEXTS[number], subject)
