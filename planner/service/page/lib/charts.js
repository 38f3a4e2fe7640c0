// One look for every ECharts chart.
import { h } from "./dom.js";

export const COLOURS = [
  "#3b6fe0",
  "#e8833a",
  "#27a383",
  "#a463d6",
  "#d9567b",
  "#d1a919",
  "#3aa9cf",
  "#8a6a4f",
  "#7fae2e",
  "#8b95a7",
];
export const GREY = COLOURS.at(-1);
export const themeColour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);

const charts = new Map();
const resizer = new ResizeObserver((entries) => {
  for (const { target, contentRect } of entries) if (contentRect.width) charts.get(target)?.();
});

/** A chart's element. It is drawn once it is in the page, and again when its size changes. */
export function chart(label, height, option, renderer = "svg") {
  const element = h("div", { class: "chart", style: `height: ${height}px`, role: "img", "aria-label": label });
  charts.set(element, () => {
    const drawn = echarts.getInstanceByDom(element);
    if (drawn) return drawn.resize();
    const instance = echarts.init(element, theme(), { renderer });
    instance.setOption({ ...option, legend: option.legend && { type: "scroll", ...option.legend } });
    if (option.onclick) instance.on("click", option.onclick);
  });
  resizer.observe(element);
  return element;
}

/** Frees the charts that have left the page. */
export function disposeCharts() {
  for (const element of charts.keys()) {
    if (element.isConnected) continue;
    echarts.getInstanceByDom(element)?.dispose();
    resizer.unobserve(element);
    charts.delete(element);
  }
}

/** A tooltip as an element: ECharts would take a string as HTML. */
export function tooltip(lines) {
  return {
    formatter: (point) =>
      h(
        "div",
        null,
        lines(point).map((line) => h("div", null, line)),
      ),
  };
}

/** A chart's figures, for a keyboard or a screen reader. */
export const asTable = (table) => h("details", null, h("summary", null, "As a table"), table);

function theme() {
  const [text, muted, line] = ["text", "muted", "line"].map(themeColour);
  const axis = {
    nameLocation: "middle",
    nameGap: 28,
    nameTextStyle: { color: muted },
    axisLabel: { color: muted, hideOverlap: true },
    axisLine: { lineStyle: { color: line } },
    axisTick: { show: false },
    splitLine: { lineStyle: { color: line } },
  };
  return {
    color: COLOURS,
    animation: false,
    textStyle: { color: text, fontFamily: getComputedStyle(document.body).fontFamily },
    grid: { left: 4, right: 16, top: 36, bottom: 4, outerBoundsMode: "same", outerBoundsContain: "all" },
    legend: {
      top: 0,
      left: 0,
      bottom: "auto",
      icon: "circle",
      itemWidth: 10,
      itemHeight: 10,
      textStyle: { color: text },
      pageTextStyle: { color: muted },
      pageIconSize: 10,
    },
    tooltip: {
      confine: true,
      backgroundColor: themeColour("card"),
      borderColor: line,
      textStyle: { color: text, fontSize: 13 },
    },
    categoryAxis: axis,
    valueAxis: axis,
    logAxis: axis,
  };
}
