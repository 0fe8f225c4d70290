"""Sample mail for the demo, generated from templates. It does not measure accuracy."""

import random
from email.utils import formatdate
from typing import Literal

DOMAIN = "example.test"
SAMPLE_COUNTS: dict[Literal["ham", "spam"], int] = {"ham": 600, "spam": 300}
_START_OF_2026 = 1_767_225_600

_WORDS = {
    "thing": "budget, roadmap, contract, invoice run, release plan, audit report, rota, test plan, "
    "migration, survey, floor plan, backup policy, training course, tender, newsletter draft",
    "day": "Monday, Tuesday, Wednesday, Thursday, Friday, tomorrow, next week, this afternoon",
    "team": "finance, support, design, legal, operations, research, the warehouse, purchasing",
    "place": "room 2, the canteen, the library, the second floor, the workshop, reception",
    "prize": "gift card, cash bonus, luxury cruise, new phone, jackpot, voucher, gold watch",
    "product": "miracle pills, crypto robot, replica watches, slimming tea, casino chips, loans",
    "amount": "$500, $2,500, $10,000, $950,000, 5 BTC, 750 EUR, $4.5 million",
    "hurry": "today only, within 24 hours, right now, before midnight, immediately",
}
_SUBJECTS = {
    "ham": (
        "Notes on the {thing}",
        "Re: the {thing} for {team}",
        "Meeting in {place}, {day}",
        "Question from {team} about the {thing}",
        "Can we move the review to {day}?",
        "Second draft of the {thing}",
    ),
    "spam": (
        "You have WON a {prize}!",
        "Claim {amount} {hurry}",
        "90% off {product}, {hurry}",
        "Final warning: verify your account {hurry}",
        "Earn {amount} a week with {product}",
        "Your {prize} is waiting",
    ),
}
_SENTENCES = {
    "ham": (
        "I have read the {thing} and left a few comments in the margin.",
        "Could we go through it with {team} {day}?",
        "The figures from {team} arrived late, so the {thing} is a day behind.",
        "We have booked {place} for an hour.",
        "Thanks for sorting out the {thing} so quickly.",
        "I think the second option is simpler, but {team} should decide.",
        "The minutes are in the shared folder, under the {thing}.",
        "Let me know if {day} does not suit, and I will find another slot.",
        "One thing we missed: who tells {team} about the change?",
        "The printer near {place} is working again.",
        "I am out {day}, and will pick this up when I am back.",
        "Agreed, let us keep the {thing} as it is for this quarter.",
        "There is cake in {place} for anyone who wants some.",
        "Nothing else has changed since the version that {team} saw.",
    ),
    "spam": (
        "Congratulations, your email was selected to receive a {prize}!",
        "Click here {hurry} to claim {amount}.",
        "Order {product} with no prescription and no credit check.",
        "This exclusive offer expires {hurry}, so act fast!",
        "Your account will be suspended unless you confirm your password {hurry}.",
        "Make {amount} from home, guaranteed, with zero risk.",
        "Send your bank details and a small fee to unlock {amount}.",
        "Thousands of happy customers already love our {product}.",
        "Dear winner, this is 100% genuine and absolutely free.",
        "Buy now and get a free {prize} with every order.",
        "Visit http://offers.example/{number} for unbeatable discounts.",
        "To be removed from our list, reply with your card number.",
    ),
}
_SENDERS = {
    "ham": ("office", "accounts", "projects", "helpdesk", "facilities", "planning"),
    "spam": ("winner", "deals", "security-alert", "promo", "lottery", "noreply"),
}


def generate_sample_message(label: Literal["ham", "spam"], index: int) -> bytes:
    """Return a message that is a deterministic function of `label` and `index`."""
    rng = random.Random(f"{label} {index}")

    def fill_template(template: str) -> str:
        words = {name: rng.choice(choices.split(", ")) for name, choices in _WORDS.items()}
        return template.format(number=rng.randrange(10_000), **words)

    domain = "partner.example" if label == "ham" else f"offers{rng.randrange(100)}.example"
    return compose_message(
        f"{rng.choice(_SENDERS[label])}@{domain}",
        fill_template(rng.choice(_SUBJECTS[label])),
        "\n".join(map(fill_template, rng.sample(_SENTENCES[label], rng.randint(3, 6)))),
        f"{label[0]}{index}",
    )


def generate_test_messages() -> list[bytes]:
    return [
        generate_sample_message(label, 10_000 + index)
        for index in range(4)
        for label in SAMPLE_COUNTS
    ]


def generate_novel_spam(variant: int) -> bytes:
    """Return spam that resembles the site's ham, so that the initial model misses it."""
    greeting = ("Hello,", "Good morning,")[variant % 2]
    return compose_message(
        "editor@directory-listing.example",
        "Question about your entry in the trade directory",
        f"{greeting}\nWe are preparing the next edition of our international trade directory.\n"
        "Could you look through the draft entry for your firm, sign it and return it by Friday?\n"
        "The listing renews each year at the standard publication rate. Thanks for your help.",
        f"directory {variant}",
    )


def compose_message(sender: str, subject: str, text: str, seed: str) -> bytes:
    rng = random.Random(seed)
    headers = (
        f"From: {sender}\nTo: inbox@{DOMAIN}\nSubject: {subject}\n"
        f"Date: {formatdate(_START_OF_2026 + rng.randrange(300 * 86_400))}\n"
        f"Message-ID: <{rng.getrandbits(64):x}@{sender.partition('@')[2]}>\n"
    )
    return f"{headers}\n{text}\n".replace("\n", "\r\n").encode()
