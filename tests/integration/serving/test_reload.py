"""Reloading a served bundle frees the previous model."""

import asyncio
import gc
import weakref

from conceptserve import Explainer
from conceptserve.core.threads import get_blas_controller
from conceptserve.serving.registry import ModelRegistry
from conceptserve.serving.settings import Settings


def test_registry_frees_replaced_model(toy_bundle, discovered_bundle, tmp_path, monkeypatch):
    engines, load = [], Explainer.load

    def load_with_cycle(*arguments, **settings):
        explainer = load(*arguments, **settings)
        # The OpenVINO engine has a similar reference cycle.
        vars(explainer.inference)["itself"] = explainer.inference
        engines.append(weakref.ref(explainer.inference))
        return explainer

    async def replace_bundle():
        (link := tmp_path / "current").symlink_to(toy_bundle.path)
        settings = Settings(model="toy:Planted", engine="torch", threads=1, reload_interval=0.02)
        registry = ModelRegistry([str(link)], settings)
        await registry.start()
        gc.freeze()  # As the server does.
        link.unlink()
        link.symlink_to(discovered_bundle.path)
        watch_task = asyncio.create_task(registry.watch_bundles())
        try:
            async with asyncio.timeout(20):
                while engines[0]():  # noqa: ASYNC110
                    await asyncio.sleep(0.02)
            return registry.find_entry(None).loaded.bundle.digest
        finally:
            watch_task.cancel()
            await registry.stop()
            gc.unfreeze()

    monkeypatch.setattr(Explainer, "load", load_with_cycle)
    with get_blas_controller().limit(limits=None):  # Restore the BLAS limits on exit.
        assert asyncio.run(replace_bundle()) == discovered_bundle.digest
