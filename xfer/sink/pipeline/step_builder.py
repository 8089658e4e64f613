"""Turn the stages of a configuration into steps, and check the settings of the built-in ones."""

from collections.abc import Callable, Mapping
from pathlib import Path

from msgspec import Struct

from xfer.base.errors import BadConfig, show
from xfer.base.globs import matcher
from xfer.config.model import Config, Stage
from xfer.config.stage_settings import COMMON_KEYS
from xfer.config.toml_tables import Table, suggestion
from xfer.sink.pipeline.command_step import Command
from xfer.sink.pipeline.step_interface import Builtin, Step


class PreparedStage(Struct, frozen=True):
    """A configured stage, with the step that does its work."""

    stage: Stage
    step: Step
    matches: Callable[[bytes], object]

    def wants(self, current: bytes) -> bool:
        return bool(self.matches(current)) and self.step.wants(current)


Steps = dict[tuple[bytes, str], PreparedStage]  # By inbox and name.


def prepare(config: Config, home: Path, builtins: Mapping[str, Builtin]) -> Steps:
    """Build the steps of all inboxes. Raises BadConfig with every mistake found."""
    mistakes: list[str] = []
    steps: Steps = {}
    for rule in config.inboxes.values():
        for stage in rule.stages:
            table = Table(stage.settings, "", mistakes, f"the stage {stage.name}")
            if stage.command:
                step: Step = Command(stage, home)
            elif stage.builtin in builtins:
                for key in COMMON_KEYS:  # This lets a misspelling of one get a suggestion.
                    table.take(key, bool, None)
                step = builtins[stage.builtin](table, home)
                table.finish()
            else:
                close = suggestion(stage.builtin, builtins)
                table.complain("", f"it has no `command`, and is not built in. {close}")
                continue
            matches = matcher(stage.match or ("*",))
            steps[bytes(rule.dir.resolve()), stage.name] = PreparedStage(stage, step, matches)
    if mistakes:
        raise BadConfig([f"{show(home / 'xfer.toml')}: {m}" for m in dict.fromkeys(mistakes)])
    return steps
