"""Run the benchmarks. Needs root, Postfix, Rspamd, Redis, spamd, bogofilter and nsd.

Each also runs alone, as `python -m benchmarks.NAME`, and has its own --help.
`benchmarks.generalization` runs only alone, since it compares several corpora.
"""

import subprocess
import sys

from benchmarks.common import create_argument_parser

WITHOUT_CORPUS = ("corrections", "mailboxes", "web", "soak")

corpus = create_argument_parser(__doc__).parse_args().corpus
failed_names = []
for name in (
    "accuracy",
    "fidelity",
    "servers",
    "checks",
    "spamd",
    "interfaces",
    "commands",
    "scaling",
    "training",
    "mailbox_import",
    *WITHOUT_CORPUS,
):
    print(f"# {name}", flush=True)
    arguments = [] if name in WITHOUT_CORPUS else [corpus]
    if subprocess.run([sys.executable, "-m", f"benchmarks.{name}", *arguments]).returncode:
        failed_names.append(name)
sys.exit(f"failed: {', '.join(failed_names)}" if failed_names else 0)
