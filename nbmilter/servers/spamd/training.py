"""TELL: a client's correction, which is validated like any other user's."""

from nbmilter.config.root import Settings
from nbmilter.mail.spool import Content
from nbmilter.protocol.spamd import Request, RequestError, Status
from nbmilter.storage import Store
from nbmilter.storage.training.sample_content import TrainingSample
from nbmilter.training.service import FEEDBACK_PRINCIPAL, TrainingService

SOURCE = "spamd"


def apply_tell_request(
    request: Request, content: Content, settings: Settings, store: Store
) -> list[str]:
    """Return the reply's header lines. Blocks, and may raise StoreError.

    `Remove` undoes only what the same user submitted with TELL. The target `remote` is ignored.
    """
    if request.sets_local and request.removes_local:
        raise RequestError("Set and Remove both name local")
    if request.sets_local and not request.message_class:
        raise RequestError("Set requires a Message-class header of ham or spam")
    if not len(content):
        raise RequestError("the message is empty", Status.EX_DATAERR)
    service = TrainingService(settings, store, FEEDBACK_PRINCIPAL)
    submitter = request.user or SOURCE
    sample = TrainingSample.from_content(content, request.message_class or "ham", submitter)
    if request.sets_local:
        (outcome,) = service.submit_samples([sample], source=SOURCE)
        return ["DidSet: local"] if outcome in ("learned", "relabelled") else []
    if request.removes_local and service.undo_events(
        submitter=submitter, source=SOURCE, fingerprint=sample.fingerprint
    ):
        return ["DidRemove: local"]
    return []
