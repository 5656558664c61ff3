"""Predicted against measured, as an SVG. Plotly would need a browser to write one."""

import math
from collections.abc import Sequence

from tokroof.fitting.score import Answered, figure
from tokroof.report.score import NAMES

_SIDE, _LEFT, _TOP, _GAP = 250, 56, 30, 24
_COLOURS = {True: "#0072b2", False: "#d55e00"}  # server engines, and the rest


def _text(x: float, y: float, words: str, extra: str = 'text-anchor="middle"') -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {extra}>{words}</text>'


def _panel(answers: Sequence[Answered], metric: str) -> str:
    points = [
        (
            math.log10(row.measured[metric]),
            math.log10(figure(row, estimate, metric).value),
            estimate.deployment.engine.is_server,
        )
        for row, estimate in answers
        if metric in row.measured and not isinstance(estimate, str)
    ]
    logs = [log for x, y, _ in points for log in (x, y)] or [0]
    low = math.floor(min(logs))
    decades = math.floor(max(logs)) + 1 - low
    scale, unit = _SIDE / decades, "ms" if metric.endswith("_ms") else "tok/s"
    parts = [
        f'<path d="M0 0V{_SIDE}H{_SIDE}M0 {_SIDE}L{_SIDE} 0" fill="none" stroke="#888"/>',
        _text(
            _SIDE / 2,
            -12,
            f"{NAMES[metric]}, predicted ({unit})",
            'text-anchor="middle" font-weight="bold"',
        ),
        _text(_SIDE / 2, _SIDE + 34, f"measured ({unit})"),
    ]
    for decade in range(decades + 1):
        label = (
            f"{10.0 ** (low + decade):g}" if low + decade < 3 else f"{10 ** (low + decade - 3):,}k"
        )
        parts.append(_text(decade * scale, _SIDE + 16, label))
        parts.append(_text(-6, _SIDE - decade * scale + 4, label, 'text-anchor="end"'))
    for server, colour in _COLOURS.items():
        dots = {
            f"M{(x - low) * scale:.0f} {_SIDE - (y - low) * scale:.0f}h0"
            for x, y, kind in points
            if kind == server
        }
        style = f'stroke="{colour}" stroke-width="2.5" stroke-linecap="round" opacity=".6"'
        parts.append(f'<path d="{"".join(sorted(dots))}" {style}/>')
    return "\n".join(parts)


def scatter_svg(answers: Sequence[Answered]) -> str:
    """One log-log panel for each metric."""
    pitch = _LEFT + _SIDE + _GAP
    width, height = len(NAMES) * pitch, _TOP + _SIDE + 66
    panels = [
        f'<g transform="translate({index * pitch + _LEFT} {_TOP})">{_panel(answers, metric)}</g>'
        for index, metric in enumerate(NAMES)
    ]
    legend = [
        _text(_LEFT, height - 8, "● vLLM, SGLang, TensorRT-LLM", f'fill="{_COLOURS[True]}"'),
        _text(
            _LEFT + pitch, height - 8, "● llama.cpp, MLX, transformers", f'fill="{_COLOURS[False]}"'
        ),
    ]
    frame = f'viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="12"'
    body = "\n".join(['<rect width="100%" height="100%" fill="#fff"/>', *panels, *legend])
    return f'<svg xmlns="http://www.w3.org/2000/svg" {frame}>\n{body}\n</svg>\n'
