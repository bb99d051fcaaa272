"""Checks the MFU_AGENT_* variables with the same readers that a job uses."""

from __future__ import annotations

import difflib
import os
import re
from collections.abc import Callable, Iterator
from typing import Any

from mfu_agent.aggregator.webhook.sender import read_url
from mfu_agent.cli import aggregator, top
from mfu_agent.cli.doctor.check import Check, fail, ok, warn
from mfu_agent.devices import load_catalogue
from mfu_agent.settings.table import DISABLE, HTTP_TOKEN, JOB_OPTIONS
from mfu_agent.settings.variable import PREFIX, VARIABLES, read_variables
from mfu_agent.trainer.job import options
from mfu_agent.trainer.job.placement import find_placement, placement_problem
from mfu_agent.trainer.steps.inspector import JobInspector
from mfu_agent.wire.credentials import read_client_credentials, read_token

# Kubernetes sets these in every pod, for each Service whose name starts with "mfu-agent".
_SERVICE_LINK = re.compile(r"_(SERVICE_HOST|SERVICE_PORT(_\w+)?|PORT(_\d+_(TCP|UDP)\w*)?)$")
_CORRECT = "Correct it, or unset it."


def known_variables() -> set[str]:
    flags = (*aggregator.command.params, *top.command.params)
    return {
        *VARIABLES,
        *(flag.envvar for flag in flags if isinstance(flag.envvar, str)),
    }


def check_variables() -> Iterator[Check]:
    """Only names are listed, since a value may be a secret."""
    given, problems = read_variables(JOB_OPTIONS)
    found = [
        fail(problem, _CORRECT)
        for _, problem in sorted(read_variables(VARIABLES.values())[1].items())
    ]
    found += [*_check_model(given, problems), *_check_readers(), *_check_names()]
    if DISABLE.read():
        found.append(fail("MFU_AGENT_DISABLE turns all reporting off.", "Unset it."))
    if problem := placement_problem():
        found.append(warn(problem, "Correct them in the launcher."))
    names = sorted(name for name in known_variables() if os.environ.get(name, "").strip())
    if not found:
        yield ok(f"Set: {', '.join(names)}" if names else "No MFU_AGENT_* variable is set")
    yield from found


def _check_model(given: dict[str, Any], problems: dict[str, str]) -> Iterator[Check]:
    if "model" not in given:
        return
    try:
        inspector = JobInspector(options.Options(**given), problems)
    except ValueError as error:
        yield fail(
            f"MFU_AGENT_MODEL can't be used: {error}", "Give the path of the model's config.json."
        )
        return
    reason = inspector.inspect(find_placement().world_size, None).reason
    if reason and not problems:
        yield warn(
            f"The variables alone give no FLOPs. {reason}",
            "Do that, unless the training script gives it.",
        )


def _check_readers() -> Iterator[Check]:
    readers: tuple[Callable[[], object], ...] = (
        load_catalogue,
        lambda: read_client_credentials(os.environ),
        lambda: read_token(os.environ, HTTP_TOKEN),
        lambda: read_url(os.environ),
    )
    for read in readers:
        try:
            read()
        except ValueError as error:
            named = "Correct it, or unset MFU_AGENT_DEVICES." if read is load_catalogue else ""
            yield fail(str(error), named or _CORRECT)


def _check_names() -> Iterator[Check]:
    known = known_variables()
    endings = sorted(name.removeprefix(PREFIX) for name in known)
    for name in sorted(os.environ):
        if name.upper().startswith(PREFIX) and not (name in known or _SERVICE_LINK.search(name)):
            near = difflib.get_close_matches(name.upper().removeprefix(PREFIX), endings, 1)
            remedy = f"Rename it, if {PREFIX}{near[0]} was meant." if near else "Unset it."
            yield warn(f"{name} is not a variable that mfu_agent reads.", remedy)
