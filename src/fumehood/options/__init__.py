"""Options: one name and one parser each, whether keyword, flag, variable or TOML key."""

from fumehood.options.keywords import OptionKeywords
from fumehood.options.layers import resolve
from fumehood.options.table import Options, parse_option

__all__ = ["OptionKeywords", "Options", "parse_option", "resolve"]
