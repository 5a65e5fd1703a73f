import numpy as np

from slotrae.evaluation import Result, evaluate


def test_result_has_a_short_repr_text_tables_and_escaped_html_tables(box_dataset, tmp_path):
    result = evaluate(box_dataset.root, masks=box_dataset.save(tmp_path / "<em>", change=np.zeros_like), limit=2)
    assert repr(result) == "Result(images=2, mbo_i=14.1, mbo_c=14.1, miou=7.0)"
    assert "95% interval" in str(result)
    html = Result({**result, "notes": ["<script> in \udcff.png"]})._repr_html_()
    assert "<th>mBO_i</th><td>14.1</td>" in html
    assert "&lt;em&gt;" in html and "&lt;script&gt; in ?.png" in html
    assert "<em>" not in html and "<script>" not in html
