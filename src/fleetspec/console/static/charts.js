// Plots in SVG. They stretch to any width, so their text is outside them.

import {h} from "./dom.js";
import {date, sum} from "./format.js";

const WIDTH = 1000, HEIGHT = 100;

const plot = (kind, label, ...shapes) => h("svg", {
  class: kind, role: "img", "aria-label": label, viewBox: `0 0 ${WIDTH} ${HEIGHT}`, preserveAspectRatio: "none",
}, shapes);
const ends = (first, last) => h("div", {class: "ends"}, h("span", {}, first), h("span", {}, last));
const legend = names => h("div", {class: "legend"},
  names.map((name, index) => h("span", {}, h("i", {class: `series-${index}`}), name)));

// Time awake as bars on a track, with a mark above it for each [kind, time].
export function strip(began, ended, awake, marks, kinds) {
  const x = at => Math.round((at - began) / (ended - began || 1) * (WIDTH - 5));
  return [
    plot("strip", "When it was awake",
      h("rect", {class: "track", x: 0, y: 45, width: WIDTH, height: 55}),
      awake.map(([from, to]) => h("rect", {class: "series-0", x: x(from), y: 45, width: x(to) - x(from) + 2, height: 55},
        h("title", {}, `awake from ${date(from)}`))),
      marks.map(([kind, at]) => h("rect", {class: `series-${kinds.indexOf(kind) + 1}`, x: x(at), y: 0, width: 5, height: 38},
        h("title", {}, `${kind} at ${date(at)}`)))),
    ends(date(began), "now"),
    legend(["awake", ...kinds]),
  ];
}

// One stacked bar for each step. `series` is a list of up to six {name, values}.
export function bars(label, series, since, length, shown) {
  const steps = series[0].values.length, width = WIDTH / steps;
  const totals = series[0].values.map((_, step) => sum(series, ({values}) => values[step]));
  const most = Math.max(...totals) || 1;
  const stack = (_, step) => {
    let y = HEIGHT;
    return series.map(({name, values}, index) => {
      const height = values[step] / most * HEIGHT;
      y -= height;
      return height > 0 && h("rect", {class: `series-${index}`, x: (step + .1) * width, y, width: width * .8, height},
        h("title", {}, `${name}, from ${date(since + step * length)}: ${shown(values[step])}`));
    });
  };
  return [
    ends(shown(Math.max(...totals)), ""),
    plot("bars", label, totals.map(stack)),
    ends(date(since), "now"),
    legend(series.map(({name}) => name)),
  ];
}
