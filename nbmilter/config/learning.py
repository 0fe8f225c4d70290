"""Settings of the model and of its training sources."""

from pathlib import Path
from typing import Annotated, Literal

from nbmilter.classifier.options import MIN_SAMPLES_PER_LABEL
from nbmilter.config.values import Count, KeyConflictError, Lifetime, Section, describe_setting


class ModelSettings(Section, frozen=True):
    kind: Annotated[
        Literal["weighted", "bernoulli"],
        describe_setting(
            "The naive Bayes variant. weighted is more accurate; bernoulli is the textbook model."
        ),
    ] = "weighted"
    laplace_denominator: Annotated[
        Literal[2, "vocabulary"],
        describe_setting(
            "The d in the Laplace smoothing (n + 1) / (m + d) of the bernoulli model."
        ),
    ] = 2
    vocabulary_size: Annotated[
        Count | None,
        describe_setting(
            "The maximum number of features in the model. Unset means the default of `model.kind`."
        ),
    ] = None
    word_list: Annotated[
        Path | None,
        describe_setting("A UTF-8 file with one word per line, used as the model's vocabulary."),
    ] = None


class LearningSettings(Section, frozen=True):
    watch_spam: Annotated[
        tuple[Path, ...],
        describe_setting(
            "Directories, Maildirs or mboxes to learn spam from, read-only. A * matches the "
            "user name."
        ),
    ] = ()
    watch_ham: Annotated[
        tuple[Path, ...],
        describe_setting(
            "Directories, Maildirs or mboxes to learn ham from, read-only. A * matches the "
            "user name."
        ),
    ] = ()
    reports_dir: Annotated[
        Path | None,
        describe_setting(
            "The directory for users' spam and ham reports from Dovecot. Unset means "
            "`state_dir` with -reports appended."
        ),
    ] = None
    mail_users: Annotated[
        tuple[str, ...],
        describe_setting("System users that may submit Dovecot reports for any mailbox."),
    ] = ("vmail", "mail", "dovecot")
    guard: Annotated[
        bool,
        describe_setting(
            "Validate each user's batch of training samples, and keep it waiting for approval "
            "if it would clearly reduce accuracy."
        ),
    ] = True
    max_lessons: Annotated[
        Count,
        describe_setting(
            "The maximum number of training samples per label. Above it, the oldest imports "
            "expire first."
        ),
    ] = 50_000
    max_age: Annotated[
        Lifetime | None,
        describe_setting(
            "How long a training sample is kept after its submission. The newest 1,000 of "
            "each label never expire."
        ),
    ] = Lifetime("730d")

    def __post_init__(self) -> None:
        if self.max_lessons < MIN_SAMPLES_PER_LABEL:
            raise KeyConflictError(
                "max_lessons", f"the model needs at least {MIN_SAMPLES_PER_LABEL} samples per label"
            )
