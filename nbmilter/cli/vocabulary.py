from collections.abc import Iterator
from typing import IO

import click

from nbmilter.cli.common import (
    json_option,
    load_command_model,
    open_command_store,
    pass_settings,
    print_json,
    print_table,
    track_progress,
)
from nbmilter.errors import NotFoundError
from nbmilter.util.text import sanitize_text
lazy from nbmilter.classifier.analysis import analyze_message
lazy from nbmilter.classifier.explanation import get_feature_weights
lazy from nbmilter.classifier.features import (
    FIRST_PHRASE,
    Features,
    extract_feature_names,
)
lazy from nbmilter.classifier.model import Model
lazy from nbmilter.config.root import Settings
lazy from nbmilter.mail.parser import ParsedMessage
lazy from nbmilter.schemas import VocabularyEntryOutput


@click.command("vocabulary")
@pass_settings
@json_option
@click.option(
    "--top",
    "max_count",
    type=click.IntRange(1),
    default=20,
    show_default=True,
    help="How many spam words, and ham words, to list.",
)
@click.option(
    "--export",
    type=click.File("w", encoding="utf-8"),
    metavar="FILE",
    help="Write every entry, as tab-separated weight, kind and text. - is standard output.",
)
@click.option(
    "--word-list", is_flag=True, help="Export only the words, in the format of model.word_list."
)
@click.argument("words", nargs=-1, metavar="[WORD]...")
def show_vocabulary(
    settings: Settings,
    as_json: bool,
    max_count: int,
    export: IO[str] | None,
    word_list: bool,
    words: tuple[str, ...],
) -> None:
    """List the model's strongest words, look up words, or export the vocabulary.

    A positive weight indicates spam, and a negative weight ham.

    \b
    Examples:
      nbmilter vocabulary
      nbmilter vocabulary invoice "click here"
      nbmilter vocabulary --export vocabulary.tsv
    """
    if export and (words or as_json):
        raise click.UsageError("--export cannot be combined with WORD or --json.")
    if word_list and not export:
        raise click.UsageError("--word-list requires --export.")
    model = load_command_model(settings)
    if not model.vocabulary_size:
        raise NotFoundError("the model has no vocabulary yet. Run `nbmilter train` first")
    if words:
        _print_entries([entry for word in words for entry in _look_up_words(model, word)], as_json)
        return
    features, weights = model.vocabulary.list_entries()
    is_word = features < FIRST_PHRASE
    if export:
        for entry in _resolve_features(settings, model, features[is_word | (not word_list)]):
            text = sanitize_text(entry.text)
            export.write(
                f"{text}\n" if word_list else f"{entry.weight:.4f}\t{entry.kind}\t{text}\n"
            )
        return
    sorted_words = features[is_word][weights[is_word].argsort(kind="stable")]
    indices = range(len(sorted_words))
    strongest_words = sorted_words[[*indices[:max_count], *indices[-max_count:]]]
    _print_entries(_resolve_features(settings, model, strongest_words), as_json)


def _look_up_words(model: Model, text: str) -> Iterator[VocabularyEntryOutput]:
    for (kind, feature_text, _), weight in get_feature_weights(model, ParsedMessage(text=text)):
        if kind in ("word", "pair"):
            yield VocabularyEntryOutput(weight or None, kind, feature_text)


def _resolve_features(
    settings: Settings, model: Model, features: Features
) -> list[VocabularyEntryOutput]:
    """Return the entries of `features`, sorted by descending weight.

    The model stores only hashes, so the names are recovered from the training samples.
    """
    weights = model.vocabulary.get_weights(features)
    unresolved_weights = dict(zip(features.tolist(), weights.tolist(), strict=True))
    entries = []
    samples = open_command_store(settings).samples.iter_accepted_messages()
    for _, message in track_progress(samples, "Reading", model.ham_count + model.spam_count):
        if not unresolved_weights.keys().isdisjoint(
            analyze_message(message, model.verifier).features.tolist()
        ):
            for feature, (kind, text, _) in extract_feature_names(message, model.verifier).items():
                if feature in unresolved_weights:
                    entries.append(
                        VocabularyEntryOutput(unresolved_weights.pop(feature), kind, text)
                    )
        if not unresolved_weights:
            break
    return sorted(entries, key=lambda entry: (-(entry.weight or 0), entry.kind, entry.text))


def _print_entries(entries: list[VocabularyEntryOutput], as_json: bool) -> None:
    if as_json:
        for entry in entries:
            print_json(entry)
        return
    rows = (
        ("unknown" if entry.weight is None else f"{entry.weight:+7.2f}", entry.kind, entry.text)
        for entry in entries
    )
    print_table((" Weight", "Kind", "Text"), rows)
