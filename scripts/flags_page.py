"""Prints docs/flags.md, from the configs. A test fails when the page is out of date."""

from collections import defaultdict

from grpo_trainer.cli.commands import COMMANDS
from grpo_trainer.cli.fields import flags_of
from grpo_trainer.cli.help import description_of, section_of

OPENING = """# Flags

`--help` lists one command's. Each also works in a [config file](running.md#config-files). The routes are with
[the server](server-routes.md), [the API](rollout-api.md#routes), [the router](scaling.md#several-servers),
[grpo-reward](rewards.md#grpo-reward) and [grpo-data](clusters.md#grpo-data).

To renew this page: `python scripts/flags_page.py > docs/flags.md`."""


def main() -> None:
    sections: dict[str, dict[tuple[str, str], list[str]]] = defaultdict(lambda: defaultdict(list))
    for role, command in sorted(COMMANDS.items(), key=lambda each: each[0] != "run"):
        for flag in flags_of(command.config_type):
            title = section_of(command.config_type, flag.field).replace("This command", command.name)
            names = ", ".join(f"`{each}`" for each in flag.names or [flag.field.upper()])
            sections[title][names, " ".join(description_of(command.config_type, flag).split())].append(role)
    print(OPENING)
    for title, rows in sorted(sections.items(), key=lambda each: each[0].startswith("grpo-")):
        print(f"\n## {title}\n\n| Flag | Of `grpo-` | Meaning |\n|---|---|---|")
        for (names, meaning), roles in rows.items():
            print(f"| {names} | {', '.join(roles)} | {meaning} |")


if __name__ == "__main__":
    main()
