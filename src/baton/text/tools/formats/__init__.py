"""How each model family spells a tool call: one file a format."""

from baton.text.tools.formats.base import CallFormat
from baton.text.tools.formats.gemma4 import Gemma4Format
from baton.text.tools.formats.glm import GlmFormat
from baton.text.tools.formats.harmony import HarmonyFormat
from baton.text.tools.formats.hermes import HermesFormat
from baton.text.tools.formats.lfm2 import Lfm2Format
from baton.text.tools.formats.llama3 import Llama3Format
from baton.text.tools.formats.mistral import MistralFormat, MistralListFormat
from baton.text.tools.formats.qwen_xml import QwenXmlFormat

GENERIC = HermesFormat()  # also what the generic prompt teaches to a model that has no format of its own
FORMATS = (
    GENERIC,
    QwenXmlFormat(),
    GlmFormat(),
    Gemma4Format(),
    HarmonyFormat(),
    Lfm2Format(),
    MistralFormat(),
    MistralListFormat(),
    Llama3Format(),
)

__all__ = ["FORMATS", "GENERIC", "CallFormat"]
