"""Writes the FLOPs readers' defaults.json from the installed transformers' config classes.

Run it after adding a family: python -m benchmarks.flops_defaults
"""

from __future__ import annotations

import dataclasses
import json
import re
from pathlib import Path
from typing import Any

import transformers
from transformers.models.auto.configuration_auto import CONFIG_MAPPING

import mfu_agent.flops.transformers
from mfu_agent.flops.transformers.families import FAMILIES
from mfu_agent.flops.transformers.family_keys import SYNONYMS

PACKAGE = Path(mfu_agent.flops.transformers.__file__).parent
READERS = ("families", "patterns", "layers", "recurrent", "gemma4", "reader")
HEAD_SIZES = ("head_dim", "d_kv", "kv_channels", "v_head_dim")


def keys_read() -> set[str]:
    """Every name that the readers mention. A superset does no harm."""
    source = "".join((PACKAGE / f"{name}.py").read_text() for name in READERS)
    return {*re.findall(r'"(\w+)"', source), *SYNONYMS, *" ".join(SYNONYMS.values()).split()}


def declared(config_class: Any, wanted: set[str]) -> dict[str, Any]:
    fields = dataclasses.fields(config_class)
    return {f.name: f.default for f in fields if f.name in wanted - {"architectures"}}


def family_entry(model_type: str, wanted: set[str]) -> dict[str, Any]:
    config_class = CONFIG_MAPPING[model_type]
    defaults = declared(config_class, wanted)
    aliases: dict[str, list[str]] = {}
    for one, other in config_class.attribute_map.items():
        field, alias = (one, other) if one in defaults else (other, one)
        if field in defaults and alias not in defaults:
            aliases.setdefault(field, []).append(alias)
    entry: dict[str, Any] = {"defaults": defaults, "aliases": aliases}
    # Where the class takes a null head size, it means hidden / heads. Others ignore a null.
    never_null = [
        field.name
        for field in dataclasses.fields(config_class)
        if field.name in HEAD_SIZES and field.default and "None" not in str(field.type)
    ]
    return {**entry, "never_null": never_null} if never_null else entry


def multimodal_entry(model_type: str, wanted: set[str]) -> dict[str, Any] | None:
    """The type of a model's text part, and the defaults that the model sets differently."""
    try:
        config_class = CONFIG_MAPPING[model_type]
        if "text_config" not in config_class.sub_configs:
            return None
        text_type = config_class().text_config.model_type
        text = config_class(text_config={"model_type": text_type}).text_config.to_dict()
    except Exception:  # some classes can't be built without a checkpoint or another library
        return None
    if text_type not in FAMILIES:
        return None
    plain = CONFIG_MAPPING[text_type]().to_dict()
    differing = {k: v for k, v in text.items() if k in wanted and v != plain.get(k)}
    differing.pop("layer_types", None)
    return {**differing, "model_type": text_type}


def table() -> dict[str, Any]:
    wanted = keys_read()
    parents = {name: multimodal_entry(name, wanted) for name in sorted(CONFIG_MAPPING.keys())}
    return {
        "source": f"transformers {transformers.__version__}",
        "families": {name: family_entry(name, wanted) for name in sorted(FAMILIES)},
        "multimodal": {name: entry for name, entry in parents.items() if entry},
    }


def main() -> None:
    sections = []
    for title, section in table().items():
        if isinstance(section, dict):
            rows = ",\n".join(f"  {json.dumps(k)}: {json.dumps(v)}" for k, v in section.items())
            sections.append(f' "{title}": {{\n{rows}\n }}')
        else:
            sections.append(f' "{title}": {json.dumps(section)}')
    (PACKAGE / "defaults.json").write_text("{\n" + ",\n".join(sections) + "\n}\n")


if __name__ == "__main__":
    main()
