"""An IPython start-up file that adds the data of a matplotlib figure to its result, as E2B's `chart`.

It needs E2B's package `e2b-charts` in the image. Without the package, a figure is only an image.
"""


def _add_chart_formatter() -> None:
    # The file runs in the namespace of the user's code, so its names are kept inside this function.
    import sys

    from IPython import get_ipython
    from IPython.core.formatters import BaseFormatter

    class ChartFormatter(BaseFormatter):
        def __call__(self, value: object) -> object:
            figures = sys.modules.get("matplotlib.figure")
            if not figures or not isinstance(value, figures.Figure):
                return None
            try:
                from e2b_charts import chart_figure_to_dict

                return chart_figure_to_dict(value) or None
            except Exception:  # The package is missing, or cannot read this kind of figure.
                return None

    display = get_ipython().display_formatter
    display.formatters["e2b/chart"] = ChartFormatter(parent=display)


_add_chart_formatter()
del _add_chart_formatter
