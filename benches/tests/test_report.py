import unittest
from xml.etree import ElementTree

from comparison import report
from comparison.ratios import against_fastest

SVG = "{http://www.w3.org/2000/svg}"


class Plot(unittest.TestCase):
    def test_a_win_lies_above_the_line_of_par_and_a_loss_below(self):
        rows = against_fastest([[1] * 6], {"peer": [[0.5, 1, 2, 2, 2, 2]]})
        chart = ElementTree.fromstring(report.plot({"a<b": rows, "short": rows[:3]}))
        [par] = [path for path in chart.iter(f"{SVG}path") if path.get("stroke") == "black"]
        par_y = float(par.get("d").split()[1].partition("H")[0])
        loss, level, win, *_ = (float(dot.get("cy")) for dot in chart.iter(f"{SVG}circle"))
        self.assertTrue(loss > level == par_y > win)
        words = [text.text for text in chart.iter(f"{SVG}text")]
        self.assertTrue("a<b" in words and "short" not in words)

    def test_there_is_no_plot_without_a_sweep(self):
        self.assertIsNone(report.plot({}))
