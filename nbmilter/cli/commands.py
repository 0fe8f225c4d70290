"""The table of subcommands. Each name here is a command, with `_` in place of `-`.

The imports are lazy, so a run loads only the module of the command that it invokes.
"""

# ruff: noqa: F401

lazy from nbmilter.cli.api_key import api_key_group as api_key
lazy from nbmilter.cli.backup import create_backup as backup
lazy from nbmilter.cli.check import check_settings_file as check
lazy from nbmilter.cli.compare import compare_verdicts as compare
lazy from nbmilter.cli.completion import print_completion_script as completion
lazy from nbmilter.cli.console import print_sign_in_link as console
lazy from nbmilter.cli.demo import run_demo as demo
lazy from nbmilter.cli.digest import send_digests_now as digest
lazy from nbmilter.cli.doctor import diagnose_installation as doctor
lazy from nbmilter.cli.evaluate import evaluate_accuracy as evaluate
lazy from nbmilter.cli.explain import explain_verdict as explain
lazy from nbmilter.cli.health import check_health as health
lazy from nbmilter.cli.init import import_mailboxes as init
lazy from nbmilter.cli.lessons import lessons_group as lessons
lazy from nbmilter.cli.lists import allow_group as allow
lazy from nbmilter.cli.lists import deny_group as deny
lazy from nbmilter.cli.lists import edit_preferences as preferences
lazy from nbmilter.cli.man import print_man_page as man
lazy from nbmilter.cli.move_store import move_store
lazy from nbmilter.cli.postfix_config import print_postfix_config as postfix_config
lazy from nbmilter.cli.quarantine import quarantine_group as quarantine
lazy from nbmilter.cli.restore import restore_backup as restore
lazy from nbmilter.cli.score import score_messages as score
lazy from nbmilter.cli.serve import start_daemon as serve
lazy from nbmilter.cli.setup import set_up_host as setup
lazy from nbmilter.cli.status import show_status as status
lazy from nbmilter.cli.trace import trace_messages as trace
lazy from nbmilter.cli.train import train_model as train
lazy from nbmilter.cli.tune import tune_thresholds as tune
lazy from nbmilter.cli.vocabulary import show_vocabulary as vocabulary
