"""Build the form's options from the host's providers and models, and validate names against them."""

from difflib import get_close_matches

from keepturn.dsh.form.labels import LocalizedText
from keepturn.dsh.messages import Message

CATALOG_KEYS = ("fallbacks", "providers", "models")


class FieldOption(Message, omit_defaults=False):
    value: str
    label: LocalizedText
    help: LocalizedText | None = None
    group: str = ""


class CatalogEntry(Message):
    id: str
    name: str


class CatalogProvider(CatalogEntry):
    models: list[CatalogEntry] = []
    """Empty if the provider lists no models, has no API key, or timed out."""


def list_options(key: str, catalog: list[CatalogProvider]) -> list[FieldOption]:
    routes = [(provider, model) for provider in catalog for model in provider.models]
    if key == "fallbacks":
        return [
            _build_option(f"{provider.id}/{model.id}", model.name, provider.name)
            for provider, model in routes
        ]
    entries = catalog if key == "providers" else [model for _, model in routes]
    return list({entry.id: _build_option(entry.id, entry.name) for entry in entries}.values())


def find_unknown_names(key: str, names: list[str], catalog: list[CatalogProvider]) -> list[str]:
    known_names = {option.value for option in list_options(key, catalog)}
    if key == "fallbacks":  # a model name cannot be validated if its provider lists no models
        providers_without_models = {provider.id for provider in catalog if not provider.models}
        names = [name for name in names if name.partition("/")[0] not in providers_without_models]
    return [name for name in names if known_names and name not in known_names]


def describe_unknown_name(key: str, name: str, catalog: list[CatalogProvider]) -> LocalizedText:
    values_by_label = {
        "/".join(filter(None, [option.group, option.label.en])): option.value
        for option in list_options(key, catalog)
    }
    labels_by_spelling = {
        text.lower(): label for label, value in values_by_label.items() for text in (label, value)
    }
    en, zh = f"DSH does not list {name}.", f"DSH 未列出 {name}。"
    for spelling in get_close_matches(name.lower(), labels_by_spelling, n=1):
        suggestion = labels_by_spelling[spelling]
        return LocalizedText(
            f"{en} Remove it and add {suggestion} from the list.",
            f"{zh}请移除它，再从列表中添加 {suggestion}。",
        )
    return LocalizedText(f"{en} Remove it and choose from the list.", f"{zh}请移除它，再从列表中选择。")


def _build_option(value: str, name: str, group: str = "") -> FieldOption:
    return FieldOption(value, LocalizedText(name, name), group=group)
