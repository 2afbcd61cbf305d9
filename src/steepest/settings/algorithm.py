"""Which rule each of an optimizer's groups has: the optimizer's own, within that group's wrappers."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

from steepest import wrappers
from steepest.compiler.wrapping import check_wrapper
from steepest.rules import Rule, Wrapper, fields, wrapped
from steepest.rules.cautious import BY_KEYWORD
from steepest.settings.options import Group, nearest

_BUILT_IN = {wrapped.name_of(cls): cls for cls in [getattr(wrappers, name) for name in wrappers.__all__]}
_BUILT_IN_KEYS = [key for cls in _BUILT_IN.values() for key in wrapped.keys_of(cls)]


class Algorithm:
    """A group names its wrappers, so that it stays plain data.

    Args:
        classes: By name, those of the wrappers that the optimizer has been given.
    """

    def __init__(self, rule: type[Rule], classes: Mapping[str, type[Wrapper]] | None = None) -> None:
        self.rule, self.classes = rule, dict(classes or {})
        self._keywords = {key: cls for key, cls in BY_KEYWORD.items() if key not in fields.names(rule)}
        self._is_wrapped, self._keys = "wrappers" not in fields.names(rule), ("wrappers", *self._keywords)

    def names(self, group: Mapping[str, Any]) -> tuple[str, ...]:
        """Of the group's wrappers, but for those that a keyword stands for."""
        return tuple(group.get("wrappers", ())) if self._is_wrapped else ()

    def of(self, group: Mapping[str, Any]) -> type[Rule]:
        if group.keys().isdisjoint(self._keys):
            return self.rule
        innermost = [cls for key, cls in self._keywords.items() if group.get(key)]
        return wrapped.class_of(self.rule, [*innermost, *map(self.classes.__getitem__, self.names(group))])

    def settle(self, group: Group, defaults: Mapping[str, Any], is_edited: bool = False) -> None:
        """Put names in place of the group's wrappers, and give it their fields.

        Args:
            is_edited: Whether it has run already. Then a wrapper's own values go before those that the group has.
        """
        if not (self._is_wrapped and "wrappers" in group):
            return
        given, names = group["wrappers"], []
        for each in given if isinstance(given, list | tuple) else [] if given is None else [given]:
            names.append(name := self._learn(each))
            if isinstance(each, Wrapper):
                own = {key: fields.plain(x) for key, x in wrapped.settings_of(each).items()}
                group.update(own if is_edited else own | group)
                continue
            for key, field in zip(wrapped.keys_of(cls := self.classes[name]), dataclasses.fields(cls), strict=True):
                if group.setdefault(key, defaults.get(key, field.default)) is dataclasses.MISSING:
                    del group[key]
                    raise ValueError(f"{cls.__name__} has no default for {field.name}: pass {key}")
        group["wrappers"] = tuple(names)

    def _learn(self, given: Any) -> str:
        if isinstance(given, str):
            known = _BUILT_IN | self.classes
            if (cls := {_letters(name): cls for name, cls in known.items()}.get(_letters(given))) is None:
                raise ValueError(f"there is no wrapper {given!r}; {nearest(given, known)}")
        else:
            check_wrapper(given)
            cls = type(given)
        if self.classes.setdefault(name := wrapped.name_of(cls), cls) is not cls:
            raise ValueError(f"two wrappers of this optimizer have the name {name!r}: rename the class of one")
        return name


def _letters(name: str) -> str:
    return re.sub(r"[\s_-]", "", name).lower()


def wrapper_keys(settings: Mapping[str, Any]) -> list[str]:
    """Those of the fields of the built-in wrappers, and of any among `settings`."""
    lists = [x if isinstance(x, list | tuple) else [x] for key, x in settings.items() if key.endswith("wrappers")]
    given = [type(each) for found in lists for each in found if isinstance(each, Wrapper)]
    return _BUILT_IN_KEYS + [key for cls in given for key in wrapped.keys_of(cls)]
