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
<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>${name}: meshplan ${command}</title>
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
.band { fill: var(--line); }
.wait { fill: none; stroke: var(--muted); }
.due { stroke: var(--text); stroke-width: 2; }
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
${next.body()}\
</body>
</html>
