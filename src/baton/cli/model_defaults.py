"""Each model's sampling defaults, laid over the server's."""

from collections.abc import Mapping

from msgspec import structs

from baton.frontend import Options, parse_defaults
from baton.request.errors import SetupError


def model_defaults(defaults: Options, texts: Mapping[str, str | None]) -> dict[str, Options]:
    blank, merged = structs.asdict(Options()), {}
    for model, text in texts.items():
        try:
            own = structs.asdict(parse_defaults(text))
        except SetupError as error:
            raise SetupError(f"models.{model}: {error.message}") from None
        merged[model] = structs.replace(
            defaults, **{name: value for name, value in own.items() if value != blank[name]}
        )
    return merged
