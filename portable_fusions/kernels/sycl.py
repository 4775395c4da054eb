"""The SPIR-V built-ins behind Intel's eager functions. Only its Triton can compile them.

Its ``libdevice`` has other functions under those names, with other bits.
"""

from typing import Any

import triton.language as tl


def _built_in(symbol: str) -> Any:
    @tl.core.extern
    def function(x: tl.tensor, _semantic: Any = None, _builder: Any = None) -> tl.tensor:
        context = {"_builder": _builder} if _semantic is None else {"_semantic": _semantic}  # 3.3
        forms = {(tl.float32,): (symbol, tl.float32)}
        return tl.core.extern_elementwise("", "", [x], forms, is_pure=True, **context)

    return function


exp = _built_in("_Z15__spirv_ocl_expf")
log = _built_in("_Z15__spirv_ocl_logf")
log1p = _built_in("_Z17__spirv_ocl_log1pf")
sin = _built_in("_Z15__spirv_ocl_sinf")
cos = _built_in("_Z15__spirv_ocl_cosf")
tanh = _built_in("_Z16__spirv_ocl_tanhf")
erf = _built_in("_Z15__spirv_ocl_erff")
