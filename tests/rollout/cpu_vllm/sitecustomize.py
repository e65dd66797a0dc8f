"""A CPU build of vLLM packs weights for oneDNN and drops the originals, which a sync writes to.

With this folder on PYTHONPATH, every process that a test starts has that switched off, once it imports vLLM.
"""

import sys
from importlib.machinery import PathFinder, SourceFileLoader


class WithoutOneDnn(SourceFileLoader):
    @classmethod
    def find_spec(cls, name, path, target=None):
        if spec := name == "vllm._custom_ops" and PathFinder.find_spec(name, path):
            spec.loader = cls(name, spec.origin)
        return spec or None

    def exec_module(self, module):
        super().exec_module(module)
        module._supports_onednn = False


sys.meta_path.insert(0, WithoutOneDnn)
