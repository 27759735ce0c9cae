from ops.conftest import small_calls_are_fused  # noqa: F401
