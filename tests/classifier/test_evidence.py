"""A site whose ham is one discussion list, and whose spam is all HTML."""

import random

import pytest

from nbmilter.classifier.analysis import analyze_message, decode_analysis
from nbmilter.classifier.fitting import fit_model
from nbmilter.classifier.model import Model
from nbmilter.classifier.options import FitOptions
from nbmilter.classifier.sender import MailKind
from nbmilter.mail.parser import parse_message
from nbmilter.training.estimates import describe_estimates, find_missing_ham_kinds
from tests.classifier.synthetic import VERIFIER, build_example, generate_text

SIGN_IN_CODE = "Your sign-in code is 482913. It expires in ten minutes. Do not share this code."
NEWSLETTER = (
    "This month in the garden: how to prune roses, our autumn opening hours, and a discount for "
    "members. You receive this email because you subscribed. Unsubscribe or update preferences."
)


def format_results(domain, is_authenticated):
    outcome = "pass" if is_authenticated else "none"
    return f"Authentication-Results: {VERIFIER}; spf={outcome} smtp.mailfrom={domain}\n"


def build_html_message(address, text, *, is_authenticated=True):
    domain = address.partition("@")[2]
    return (
        f"{format_results(domain, is_authenticated)}From: {address}\nSubject: {text[:20]}\n"
        f"List-Unsubscribe: <https://{domain}/u>\nContent-Type: multipart/mixed; boundary=b\n\n"
        f'--b\nContent-Type: text/html\n\n<table><td>{text} <a href="https://{domain}/">go</a>\n'
        "--b--\n"
    ).encode()


def build_list_message(text):
    return (
        f"{format_results('lists.example.org', True)}From: member@example.org\nSubject: talk\n"
        f"List-Id: <talk.lists.example.org>\nList-Post: <mailto:talk@example.org>\n\n{text}\n"
    ).encode()


SAMPLES = [
    *(build_example(build_list_message(generate_text(n, False)), False) for n in range(300)),
    *(
        build_example(build_html_message(f"offer@shop{n}.example", generate_text(n, True)), True)
        for n in range(200)
    ),
]


def fit_with(*extra_samples):
    model = fit_model([*SAMPLES, *extra_samples], FitOptions(verifier=VERIFIER)).model
    return Model.from_buffer(model.to_bytes())


def score_content(model, content):
    result = model.score_message(parse_message(content))
    model_score = model.metadata.calibration.compute_score(result.log_odds)
    points = sum(adjustment.points for adjustment in result.adjustments)
    assert model_score + points == pytest.approx(result.score)
    return result.score, [adjustment.name for adjustment in result.adjustments]


@pytest.fixture(scope="module")
def model():
    return fit_with()


@pytest.mark.parametrize("text", [SIGN_IN_CODE, NEWSLETTER])
def test_unfamiliar_ham_is_not_flagged(model, text):
    content = build_html_message("hello@garden.example", text)
    features = analyze_message(parse_message(content), VERIFIER).features

    assert model.score_features(features).score >= 8
    score, names = score_content(model, content)
    assert (score < 5, names) == (True, ["UNFAMILIAR"])


def test_new_spam_is_flagged_but_needs_corroboration_for_the_quarantine(model):
    text = generate_text(9000, True)
    authenticated = build_html_message("offer@new.example", text)
    unauthenticated = build_html_message("offer@new.example", text, is_authenticated=False)
    near_duplicate = build_html_message("offer@new.example", f"Hi! {generate_text(1, True)}")

    assert score_content(model, authenticated) == (7.9, ["UNCORROBORATED"])
    assert score_content(model, unauthenticated)[0] >= 8
    assert score_content(model, near_duplicate)[0] >= 8


def test_source_with_ham_and_spam_gets_the_model_score():
    model = fit_with(
        *(build_example(build_list_message(generate_text(n, True)), True) for n in range(500, 540))
    )

    score, names = score_content(model, build_list_message(generate_text(9000, True, 0.9)))
    assert (score >= 5, names) == (True, [])


def test_release_covers_the_authenticated_domain_only():
    invoice = build_html_message("billing@supplier.example", generate_text(8000, True))
    model = fit_with(build_example(invoice, False, is_correction=True))
    reminder = generate_text(8001, True, 0.9)

    assert score_content(model, build_html_message("ar@mail.supplier.example", reminder))[0] < 5
    forged = build_html_message("billing@supplier.example", reminder, is_authenticated=False)
    assert score_content(model, forged)[0] >= 5


def test_history_at_a_shared_provider_is_by_address():
    released = build_html_message("first@gmail.com", generate_text(8000, True))
    model = fit_with(build_example(released, False, is_correction=True))
    text = generate_text(8001, True, 0.9)

    assert score_content(model, build_html_message("first@gmail.com", text))[0] < 5
    assert score_content(model, build_html_message("second@gmail.com", text))[0] >= 5


@pytest.mark.parametrize("is_authenticated", [True, False])
def test_only_authenticated_spam_harms_a_history(is_authenticated):
    spam = [
        build_html_message(
            "a@bank.example", generate_text(n, True), is_authenticated=is_authenticated
        )
        for n in range(8000, 8003)
    ]
    model = fit_with(*(build_example(content, True) for content in spam))

    score, names = score_content(model, build_html_message("a@bank.example", SIGN_IN_CODE))
    assert (score >= 5) == ("BAD_HISTORY" in names) == is_authenticated


def test_site_samples_outweigh_the_reference_ham(model):
    def build_advertisement(number):
        words = random.Random(number).sample(NEWSLETTER.split(), 8)
        return build_html_message(f"offer@ad{number}.example", " ".join(words))

    ham = [
        build_html_message(f"a@firm{n}.example", generate_text(n, False)) for n in range(400, 460)
    ]
    covered_model = fit_with(
        *(build_example(content, False) for content in ham),
        *(build_example(build_advertisement(number), True) for number in range(5)),
    )

    assert model.metadata.coverage[MailKind.AUTOMATED_HTML].trust == 0
    assert covered_model.metadata.coverage[MailKind.AUTOMATED_HTML].trust == 4
    assert len(find_missing_ham_kinds(covered_model)) == len(find_missing_ham_kinds(model)) - 1


def test_results_on_one_label_only_are_not_learned():
    imported_ham = [
        build_example(build_list_message(generate_text(n, False)).partition(b"\n")[2], False)
        for n in range(100)
    ]
    model = fit_model([*imported_ham, *SAMPLES[300:]], FitOptions(verifier=VERIFIER)).model
    features = SAMPLES[0].features

    assert not model.vocabulary.get_weights(features[features < 1 << 30]).any()


def test_estimates_admit_that_no_new_sender_was_measured(model):
    _, known, new, missing = describe_estimates(model)

    assert known.startswith("Known senders: 0.00% of 300 ham flagged (0.00% to 1.3%)")
    assert new.startswith("New senders: no ham to measure; ")
    assert "newsletters" in missing


def test_analysis_round_trip():
    content = build_html_message("a@b.example", NEWSLETTER, is_authenticated=False)
    analysis = analyze_message(parse_message(content), VERIFIER)

    features, source = decode_analysis(analysis.encode())

    assert (features.tolist(), source) == (analysis.features.tolist(), analysis.source)
    assert source.check_points == 3
