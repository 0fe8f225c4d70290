import click
lazy from click.shell_completion import get_completion_class


@click.command("completion")
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def print_completion_script(context: click.Context, shell: str) -> None:
    """Print the tab completion script for a shell.

    \b
    Examples:
      nbmilter completion bash > /etc/bash_completion.d/nbmilter
      nbmilter completion fish > /etc/fish/completions/nbmilter.fish
    """
    completion_class = get_completion_class(shell)
    assert completion_class
    root_command = context.find_root().command
    click.echo(completion_class(root_command, {}, "nbmilter", "_NBMILTER_COMPLETE").source())
