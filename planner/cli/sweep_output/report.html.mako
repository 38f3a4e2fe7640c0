<%inherit file="frame.html.mako"/>\
<%!
    COLOURS = 8
%>\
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
<p>${wording.tally_text(summary)} These are predictions by meshplan ${version}; <code>meshplan show PLAN</code> explains
a plan and gives its likely range.</p>
% for note in wording.footnotes(summary):
<p>${note}</p>
% endfor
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
${self.table(wording.front_table(summary, comparison))}\
% for line in wording.recommendations(summary, (point.cell for point in comparison.front)):
<p>${line}</p>
% endfor
<% scaling = wording.scaling_table(summary, comparison) %>\
% if scaling.rows:
<h3>Where scaling stops paying</h3>
<p>${wording.SCALING_RULE}</p>
${self.table(scaling)}\
% endif
% endfor
<h2>Every cell</h2>
${self.table(wording.cells_table(summary))}\
% for line in wording.recommendations(summary, range(len(summary.rows))):
<p>${line}</p>
% endfor
