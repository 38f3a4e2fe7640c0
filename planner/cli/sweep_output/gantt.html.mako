<%inherit file="frame.html.mako"/>\
<%!
    from meshplan.planner.cli.sweep_output import gantt

    COLOURS = 8
%>\
<h2>${gantt.headline(allocation)}</h2>
% if allocation.jobs:
<p>${gantt.proof_text(allocation)} These are predictions by meshplan ${version}; <code>meshplan show PLAN</code> explains
a plan.</p>
<%
    middle = {job.name: top + gantt.ROW / 2 for lane in lanes for top, job in lane.rows}
    end_day = {job.name: job.end_day for job in allocation.jobs}
%>\
<figure>
<figcaption>Each job's bar, with its GPUs in brackets. A stroke marks a deadline, and a line joins a job to those that it waits for.</figcaption>
<svg viewBox="0 0 ${gantt.WIDTH} ${height + 40}" role="img" aria-label="Gantt chart">
% for day in ticks:
<path class="grid" d="M${x(day)} ${gantt.HEADING}V${height}"/>
<text x="${x(day)}" y="${height + 16}" text-anchor="middle">${f'{day:,.6g}'}</text>
% endfor
<text x="${(gantt.LEFT + gantt.RIGHT) / 2}" y="${height + 34}" text-anchor="middle">days</text>
% for index, lane in enumerate(lanes):
<% base = lane.top + gantt.HEADING + gantt.USE_HEIGHT %>\
<g class="c${index % COLOURS}">
<text y="${lane.top + gantt.HEADING - 8}" font-weight="bold">${gantt.use_text(lane.use)}</text>
<text x="${gantt.LEFT - 8}" y="${base - gantt.USE_HEIGHT / 2 + 4}" text-anchor="end">share in use</text>
<rect class="band" x="${gantt.LEFT}" y="${base - gantt.USE_HEIGHT}" width="${gantt.RIGHT - gantt.LEFT}" height="${gantt.USE_HEIGHT}"/>
<polygon class="mark" opacity=".45" points="${' '.join(f'{x(day)},{base - share * gantt.USE_HEIGHT:.1f}' for day, share in lane.in_use)}"/>
% for top, job in lane.rows:
<text x="${gantt.LEFT - 8}" y="${top + 15}" text-anchor="end">${gantt.label(job)}</text>
% for earlier in job.after:
<path class="wait" d="M${x(end_day[earlier])} ${middle[earlier]}V${middle[job.name]}H${x(job.start_day)}"/>
% endfor
<rect class="mark bar" x="${x(job.start_day)}" y="${top + 3}" width="${round(max(x(job.end_day) - x(job.start_day), 2), 1)}" height="${gantt.ROW - 6}"><title>${gantt.tooltip(job)}</title></rect>
% if job.deadline_days and job.deadline_days <= last_day:
<path class="due" d="M${x(job.deadline_days)} ${top}v${gantt.ROW}"/>
% endif
% endfor
</g>
% endfor
</svg>
</figure>
${self.table(gantt.jobs_table(allocation))}\
% endif
% for line in (*(gantt.notes(allocation) if allocation.jobs else allocation.reasons), *allocation.warnings):
<p>${line}</p>
% endfor
