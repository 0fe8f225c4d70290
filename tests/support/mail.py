import re

from nbmilter.demo.sample import DOMAIN, compose_message, generate_sample_message

GTUBE = "XJS*C4JDBQADN1.NSBN3*2IDNEN*GTUBE-STANDARD-ANTI-UBE-TEST-EMAIL*C.34X"
SENDER = "sender@client.test"
RECIPIENT = f"inbox@{DOMAIN}"


def make_ham(number=10_000):
    return generate_sample_message("ham", number)


def make_spam(number=10_000):
    return generate_sample_message("spam", number)


def make_gtube(subject="A test", sender=SENDER):
    return compose_message(sender, subject, GTUBE, subject)


def write_sample_messages(directory, label, count):
    directory.mkdir(parents=True)
    for number in range(count):
        (directory / f"{number}.eml").write_bytes(generate_sample_message(label, number))
    return directory


def get_header_values(message, name):
    header_block = re.split(rb"\r?\n\r?\n", message, maxsplit=1)[0]
    values = re.findall(rb"(?im)^%b[ \t]*:[ \t]*(.*?)\r?$" % re.escape(name.encode()), header_block)
    return [value.decode(errors="replace") for value in values]


def strip_spam_headers(message):
    """Remove the X-Spam headers that nbmilter prepends."""
    return re.sub(rb"\A(?:X-Spam-(?:Score|Status|Level|Flag): [^\r\n]*\r?\n)+", b"", message)
