"""How each model family spells a tool call: one file a format."""

from baton.text.tools.formats.base import CallFormat
from baton.text.tools.formats.gemma4 import Gemma4
from baton.text.tools.formats.glm import Glm
from baton.text.tools.formats.harmony import Harmony
from baton.text.tools.formats.hermes import Hermes
from baton.text.tools.formats.lfm2 import Lfm2
from baton.text.tools.formats.llama3 import Llama3
from baton.text.tools.formats.mistral import Mistral, MistralList
from baton.text.tools.formats.qwen_xml import QwenXml

GENERIC = Hermes()  # also what the generic prompt teaches to a model that has no format of its own
FORMATS = (GENERIC, QwenXml(), Glm(), Gemma4(), Harmony(), Lfm2(), Mistral(), MistralList(), Llama3())

__all__ = ["FORMATS", "GENERIC", "CallFormat"]
