import type { ScanReport } from '../../inspect/scan-report';
import { formatBytes, formatCount, sum } from '../../quantities';
import { show } from '../output';
import { barChart, htmlTable, markup, type Markup, page } from './html';
import { inItsDatabase, nameOf, sectionsOf, summaryOf } from './scan-sections';
import { type Tile, treemap } from './treemap';

const MAX_TILES = 40;
const MAX_ROWS = 200;

/** A treemap of the templates. A big key has a tile of its own, whose bytes are taken out of its template's. */
function memoryMap(report: ScanReport): Markup {
  const bigKeys = report.bigKeys.filter(({ bytes }) => bytes !== null).slice(0, MAX_TILES);
  const keyTiles = bigKeys.map((row): Tile => ({
    label: inItsDatabase(report, row.database, nameOf(row)),
    bytes: row.bytes!,
    isMarked: true,
  }));
  const templateTiles = report.templates.slice(0, MAX_TILES).map(({ database, template, bytes }): Tile => {
    const itsBigKeys = bigKeys.filter(
      (row) => row.database === database && show(row.template!) === show(template),
    );
    const bytesShownApart = sum(itsBigKeys.map((row) => row.bytes!));
    return {
      label: inItsDatabase(report, database, show(template)),
      bytes: Math.max(0, bytes - bytesShownApart),
    };
  });
  const tiles = [...keyTiles, ...templateTiles];
  const others = { label: 'all others', bytes: report.bytesScanned - sum(tiles.map(({ bytes }) => bytes)) };
  const legend =
    bigKeys.length > 0 && markup`<p>Keys that are over a limit have tiles of their own, in orange.</p>`;
  return markup`<h2>Memory by template</h2>${legend}${treemap([...tiles, others])}`;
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
  const charts = [
    chart('Memory by node', 'memoryBytes', formatBytes),
    chart('Commands a second', 'opsPerSecond', formatCount),
    chart('Connections', 'connections', formatCount),
  ];
  return page('Redis key scan', [
    markup`<p>${summaryOf(report)} ${report.at}</p>`,
    report.notices.map((notice) => markup`<p>${notice}</p>`),
    memoryMap(report),
    markup`<div class="cards">${charts}</div>`,
    sectionsOf(report, MAX_ROWS).map(({ title, rows }) => markup`<h2>${title}</h2>${htmlTable(rows)}`),
  ]);
}
