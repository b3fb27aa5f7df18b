"""Speed up Triton's interpreter, without changing what it computes or checks."""

from dataclasses import replace

from triton.runtime import interpreter


def speed_up():
    _patch_once_per_launch()
    _remember_dtypes()
    # It repeats each 32-bit sum and product in 64 bits, for an assertion that it evaluates only under `debug`.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=builder.options.debug)


def _remember_dtypes():
    """It builds its table of NumPy's dtypes again at each look-up."""
    look_up, known = interpreter._get_np_dtype, {}

    def remembered(dtype):
        if (name := dtype.scalar.name) not in known:
            known[name] = look_up(dtype)
        return known[name]

    interpreter._get_np_dtype = remembered


def _patch_once_per_launch():
    """It patches all of `triton.language` again at each call of a device function."""
    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):
        if function.__module__ in patched:
            return None
        patched.add(function.__module__)
        return patch(function)

    def launch_afresh(*args, **kwargs):
        patched.clear()
        return launch(*args, **kwargs)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh
