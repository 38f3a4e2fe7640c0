<%!
    COLOURS = 8
%>\
<%def name="table(content)">\
<div class="scroll"><table>
<thead><tr>
% for index, header in enumerate(content.headers):
<th scope="col" class="${'text' if index in content.left else 'number'}">${header}</th>
% endfor
</tr></thead>
<tbody>
% for row in content.rows:
<tr>\
% for index, cell in enumerate(row):
<td class="${'text' if index in content.left else 'number'}">${cell}</td>\
% endfor
</tr>
% endfor
</tbody>
</table></div>
</%def>\
<%def name="shape(index, x, y, tooltip='')">\
<% kind = index // COLOURS % 3 %>\
<g class="mark c${index % COLOURS}" transform="translate(${x} ${y})"><title>${tooltip}</title>\
% if kind == 0:
<circle r="4"/>\
% else:
<rect x="-3.5" y="-3.5" width="7" height="7" transform="rotate(${45 * (kind - 1)})"/>\
% endif
</g>
</%def>\
<%def name="figure(plot)">\
<% x, y = plot.x.pixel, plot.y.pixel %>\
<figure>
<figcaption>${plot.title}</figcaption>
<svg viewBox="0 0 ${frame.WIDTH} ${frame.HEIGHT}" role="img" aria-label="${plot.title}">
% for pixel, label in plot.x.ticks:
<path class="grid" d="M${pixel} ${frame.TOP}V${frame.BOTTOM}"/>
<text x="${pixel}" y="${frame.BOTTOM + 17}" text-anchor="middle">${label}</text>
% endfor
% for pixel, label in plot.y.ticks:
<path class="grid" d="M${frame.LEFT} ${pixel}H${frame.RIGHT}"/>
<text x="${frame.LEFT - 7}" y="${pixel + 4}" text-anchor="end">${label}</text>
% endfor
<path class="axis" d="M${frame.LEFT} ${frame.TOP}V${frame.BOTTOM}H${frame.RIGHT}"/>
<text x="${(frame.LEFT + frame.RIGHT) / 2}" y="${frame.HEIGHT - 6}" text-anchor="middle">${plot.x.title}</text>
<text transform="translate(13 ${(frame.TOP + frame.BOTTOM) / 2}) rotate(-90)" text-anchor="middle">${plot.y.title}</text>
% for index, line in enumerate(plot.lines):
<polyline class="series c${index % COLOURS}" points="${' '.join(f'{x(mark.x)},{y(mark.y)}' for mark in line)}"/>
% endfor
<polyline class="guide" points="${' '.join(f'{x(across)},{y(up)}' for across, up in plot.guide)}"/>
% for index, line in enumerate(plot.lines):
% for mark in line:
% if mark.ringed:
<circle class="ring" cx="${x(mark.x)}" cy="${y(mark.y)}" r="7.5"/>
% endif
${shape(index, x(mark.x), y(mark.y), mark.tooltip)}\
% endfor
% endfor
</svg>
</figure>
</%def>\
<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>${name}: meshplan sweep</title>
<style>
:root { color-scheme: light dark; --page: #fff; --text: #1a2030; --muted: #5d6678; --line: #e1e4ea; }
@media screen and (prefers-color-scheme: dark) {
  :root { --page: #11141b; --text: #e6e9f0; --muted: #9aa4b8; --line: #2c3342; }
}
body { max-width: 1160px; margin: 32px auto; padding: 0 20px; background: var(--page); color: var(--text);
  font: 14px/1.45 system-ui, sans-serif; }
h1, h2, li, .text { overflow-wrap: anywhere; }
h2 { margin-top: 40px; padding-top: 20px; border-top: 1px solid var(--line); }
p, figcaption, th { color: var(--muted); }
.plots { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(420px, 100%), 1fr)); gap: 24px; }
figure { margin: 0; break-inside: avoid; }
svg text { fill: var(--muted); font-size: 12px; }
.grid, .axis, .series, .guide, .ring { fill: none; }
.grid { stroke: var(--line); }
.axis { stroke: var(--muted); }
.series { stroke: currentColor; stroke-width: 1.5; opacity: .6; }
.guide { stroke: var(--text); stroke-dasharray: 4 4; }
.ring { stroke: var(--text); stroke-width: 1.3; }
.mark { fill: currentColor; }
.c0 { color: #3573d9; } .c1 { color: #e8850c; } .c2 { color: #12a074; } .c3 { color: #d6456a; }
.c4 { color: #8d62d9; } .c5 { color: #3bb3d4; } .c6 { color: #a3903a; } .c7 { color: #8791a3; }
.legend { display: flex; flex-wrap: wrap; gap: 2px 20px; padding: 0; list-style: none; }
.scroll { overflow-x: auto; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; }
th, td { padding: 4px 20px 4px 0; border-bottom: 1px solid var(--line); vertical-align: top; }
.text { min-width: 6em; text-align: left; }
.number { text-align: right; white-space: nowrap; }
</style>
</head>
<body>
<h1>${name}</h1>
<p>${wording.tally_text(summary)} These are predictions by meshplan ${version}; <code>meshplan show PLAN</code> explains
a plan and gives its likely range.
% if summary.counts_failures:
${wording.FAILURES_NOTE}
% endif
</p>
% for comparison, pair in zip(summary.comparisons, plots):
<h2>${wording.comparison_title(comparison)}</h2>
<div class="plots">
% for plot in pair:
${figure(plot)}\
% endfor
</div>
<ul class="legend">
% for index, series in enumerate(comparison.series):
<li><svg width="12" height="12" aria-hidden="true">${shape(index, 6, 6)}</svg> ${wording.series_text(series)}</li>
% endfor
</ul>
<h3>Pareto front</h3>
${table(wording.front_table(summary, comparison))}\
<% scaling = wording.scaling_table(summary, comparison) %>\
% if scaling.rows:
<h3>Where scaling stops paying</h3>
<p>${wording.SCALING_RULE}</p>
${table(scaling)}\
% endif
% endfor
<h2>Every cell</h2>
${table(wording.cells_table(summary))}\
</body>
</html>
