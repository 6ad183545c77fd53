def usable_families() -> tuple[str, ...]:
    return ()
