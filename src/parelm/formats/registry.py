"""Every number format, by the name under which it is stored."""

from parelm.formats.base import NumberFormat
from parelm.formats.gguf import GGUF_FORMATS
from parelm.formats.ranges import RangeFormat

FORMATS: dict[str, NumberFormat] = {
    number_format.name: number_format for number_format in (*GGUF_FORMATS.values(), *RangeFormat.every())
}
