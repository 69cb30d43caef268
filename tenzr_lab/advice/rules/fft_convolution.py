"""A convolution with a large kernel → the same by FFT."""

from collections.abc import Iterator

import jax.numpy as jnp

from tenzr_lab.advice import syntax
from tenzr_lab.advice.guesses import guess_seconds
from tenzr_lab.advice.proposal import Proposal, SearchedProgram, rule
from tenzr_lab.advice.scopes import size_of
from tenzr_lab.advice.syntax import Edit, Site
from tenzr_lab.program.ir import all_ops

_NAMES = ("conv_general_dilated", "convolve", "correlate", "_conv")
_LEAST_KERNEL = 100  # A kernel with fewer elements is taken to be too small to pay for the transforms.
_SLOWNESS = 10  # With one channel, XLA's convolution is far from the speed of a product.
_CAVEAT = "Every result then has about the same absolute error, so those far below the largest lose their digits."


@rule(
    "fft-convolution",
    "A direct convolution multiplies the whole kernel for each result, so its work is the product of the two sizes. "
    "Through the Fourier transform it is one multiplication per element, and the transforms cost little more.",
)
def fft_convolution(subject: SearchedProgram) -> Iterator[Proposal]:
    for scope, op in subject.written(*_NAMES):
        inner = next((each for each in all_ops([op]) if each.name == "conv_general_dilated"), None)
        kernel = min(map(size_of, inner.inputs)) if inner else 0
        if kernel < _LEAST_KERNEL or not jnp.issubdtype(op.dtype, jnp.inexact):
            continue
        if (site := syntax.site_of(op)) is not None and (edit := _by_fft(subject, site, op.is_call)) is not None:
            saving = _SLOWNESS * scope.runs * guess_seconds([op])
            cause = f"This convolution sums {kernel:,} products for each of its results."
            yield Proposal(site, (edit,), saving=saving, caveat=_CAVEAT, line=subject.line_of(scope, op), cause=cause)


def _by_fft(subject: SearchedProgram, site: Site, is_numpy: bool) -> Edit | None:
    if not site.callee.startswith(("convolve", "correlate")):
        return None
    given = syntax.positional(site)
    if not is_numpy and not site.callee.endswith("2d"):
        return syntax.with_arguments(site, *given[:3], *syntax.keywords(site, ("method", "precision")), 'method="fft"')
    if len(given) < 2:
        return None
    option = ', mode="valid"' if site.callee == "correlate" else ""  # That is the default of `jnp.correlate`.
    if (mode := site.argument(2, "mode")) is not None:
        option = f", mode={site.at(mode).text}"
    kernel = "_1" if site.callee.startswith("convolve") else "jnp.flip(_1).conj()"
    call = subject.fill(site, f"jax.scipy.signal.fftconvolve(_0, {kernel}", given)
    return Edit(site, f"{call}{option})")
