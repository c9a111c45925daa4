import type { ScanReport } from '../../inspect/scan-report';
import { formatBytes, formatCount, sum } from '../../quantities';
import { show } from '../output';
import { barChart, htmlTable, markup, type Markup, page } from './html';
import { inItsDatabase, nameOf, sectionsOf, summaryOf } from './scan-sections';

interface Tile {
  readonly label: string;
  readonly bytes: number;
  readonly isOffender?: boolean;
}

type Box = [left: number, top: number, width: number, height: number];

const MAX_TILES = 40;
const MAX_ROWS = 200;
/** The page's treemap has these proportions. */
const [WIDTH, HEIGHT] = [12, 5];

/** Halves the tiles by size, and the box along its longer side, again and again. `tiles` is sorted. */
function arrange(tiles: Tile[], box: Box): [Tile, Box][] {
  if (tiles.length <= 1) return tiles.map((tile) => [tile, box]);
  const total = sum(tiles.map(({ bytes }) => bytes));
  let [count, taken] = [1, tiles[0]!.bytes];
  while (count < tiles.length - 1 && taken + tiles[count]!.bytes / 2 < total / 2) {
    taken += tiles[count++]!.bytes;
  }
  const [[left, top, width, height], share] = [box, taken / total];
  const [first, second]: [Box, Box] =
    width >= height
      ? [
          [left, top, width * share, height],
          [left + width * share, top, width * (1 - share), height],
        ]
      : [
          [left, top, width, height * share],
          [left, top + height * share, width, height * (1 - share)],
        ];
  return [...arrange(tiles.slice(0, count), first), ...arrange(tiles.slice(count), second)];
}

function treemap(report: ScanReport): Markup {
  const { templates, bigKeys, bytesScanned } = report;
  const offenders = bigKeys.filter(({ bytes }) => bytes !== null).slice(0, MAX_TILES);
  const restOf = ({ database, template, bytes }: ScanReport['templates'][number]): Tile => ({
    label: inItsDatabase(report, database, show(template)),
    bytes: Math.max(
      0,
      bytes -
        sum(
          offenders.flatMap((row) =>
            row.database === database && show(row.template!) === show(template) ? row.bytes! : [],
          ),
        ),
    ),
  });
  const tiles = [
    ...offenders.map((row) => ({
      label: inItsDatabase(report, row.database, nameOf(row)),
      bytes: row.bytes!,
      isOffender: true,
    })),
    ...templates.slice(0, MAX_TILES).map(restOf),
  ];
  const all = [
    ...tiles,
    { label: 'all others', bytes: bytesScanned - sum(tiles.map(({ bytes }) => bytes)) },
  ].filter(({ bytes }) => bytes > 0);
  const percent = (part: number, whole: number): string => `${((part * 100) / whole).toFixed(3)}%`;
  const draw = ([{ label, bytes, isOffender }, [left, top, width, height]]: [Tile, Box]): Markup =>
    markup`<div class="tile ${isOffender && 'marked'}" title="${label}: ${formatBytes(bytes)}" style="left:${percent(left, WIDTH)};top:${percent(top, HEIGHT)};width:${percent(width, WIDTH)};height:${percent(height, HEIGHT)}">${width > 0.7 && height > 0.4 && markup`<span>${label}<br>${formatBytes(bytes)}</span>`}</div>`;
  return markup`<h2>Memory by template</h2>${offenders.length > 0 && markup`<p>Keys that are over a limit have tiles of their own, in orange.</p>`}<div class="treemap">${arrange(
    all.sort((a, b) => b.bytes - a.bytes),
    [0, 0, WIDTH, HEIGHT],
  ).map(draw)}</div>`;
}

export function scanHtml(report: ScanReport): string {
  const chart = (
    title: string,
    figure: 'memoryBytes' | 'opsPerSecond' | 'connections',
    format: (value: number) => string,
  ): Markup =>
    barChart(
      title,
      report.nodes.map((node) => ({ label: node.address, value: node[figure] })),
      format,
    );
  return page('Redis key scan', [
    markup`<p>${summaryOf(report)} ${report.at}</p>`,
    report.notices.map((notice) => markup`<p>${notice}</p>`),
    treemap(report),
    markup`<div class="cards">${[chart('Memory by node', 'memoryBytes', formatBytes), chart('Commands a second', 'opsPerSecond', formatCount), chart('Connections', 'connections', formatCount)]}</div>`,
    sectionsOf(report, MAX_ROWS).map(({ title, rows }) => markup`<h2>${title}</h2>${htmlTable(rows)}`),
  ]);
}
