"""vLLM's annotations name this large package's classes. Without it, structured output does not work."""


def __getattr__(name: str) -> type:
    if name.startswith("_"):
        raise AttributeError(name)
    return type(name, (), {})
