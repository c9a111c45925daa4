import type { BenchReport } from '../../bench/bench';
import { IN_FLIGHT, type Trial } from '../../bench/trial';
import { formatBytes, formatCount, formatDuration, plural } from '../../quantities';
import { orDash, table } from '../output';
import { layoutName } from '../plan-text';
import { barChart, htmlTable, type Markup, markup, page } from './html';

const MEASURES: [name: string, cell: (trial: Trial) => string][] = [
  ['reads a second', ({ reads }) => formatCount(reads.perSecond)],
  ['read p50', ({ reads }) => formatDuration(reads.p50Ms)],
  ['read p99', ({ reads }) => formatDuration(reads.p99Ms)],
  ['writes a second', ({ writes }) => formatCount(writes.perSecond)],
  ['write p50', ({ writes }) => formatDuration(writes.p50Ms)],
  ['write p99', ({ writes }) => formatDuration(writes.p99Ms)],
  ['memory', ({ memoryBytes }) => orDash(memoryBytes, formatBytes)],
  ['memory forecast', ({ forecastBytes }) => formatBytes(forecastBytes)],
  ['encoding', ({ encoding }) => encoding ?? '-'],
  ['fullest shard', ({ fullestShard }) => formatCount(fullestShard)],
  ['read one shard', ({ readShardMs }) => orDash(readShardMs, formatDuration)],
  ['delete one shard', ({ deleteShardMs }) => orDash(deleteShardMs, formatDuration)],
  ['hlen', ({ hlenMs }) => formatDuration(hlenMs)],
  [
    'share of the fullest node',
    ({ nodes }) => `${Math.round(Math.max(...nodes.map(({ share }) => share)) * 100)}%`,
  ],
];

function labelOf({ shards }: Trial): string {
  return shards === 1 ? 'plain' : formatCount(shards);
}

function rowsOf({ trials }: BenchReport): string[][] {
  return [['shards', ...trials.map(labelOf)], ...MEASURES.map(([name, cell]) => [name, ...trials.map(cell)])];
}

function notesOf({ trials, notices }: BenchReport): string[] {
  const notes = [
    `Reads and writes are of random fields, with ${IN_FLIGHT} in flight. Times include the network and this client.`,
  ];
  if (trials.some((trial) => trial.readShardMs === null)) {
    notes.push(
      'A key that big is not read or deleted in one command, since that would stall the server. --allow-stalls does it.',
    );
  }
  if (trials.some((trial) => trial.memoryBytes === null)) {
    notes.push('MEMORY is blocked, so memory was not measured.');
  }
  if (trials.some((trial) => trial.encoding === null)) {
    notes.push('OBJECT is blocked, so the encoding is unknown.');
  }
  return [...notes, ...notices];
}

function verdictOf({ recommendation }: BenchReport): string {
  return `Recommended: ${layoutName(recommendation.shards)}. ${recommendation.reason}`;
}

export function benchText(report: BenchReport): string[] {
  return ['', ...table(rowsOf(report)), '', ...notesOf(report), '', verdictOf(report)];
}

export function benchHtml(report: BenchReport): string {
  const chart = (
    title: string,
    valueOf: (trial: Trial) => number | null,
    format: (value: number) => string,
  ): Markup =>
    barChart(
      title,
      report.trials.map((trial) => ({
        label: labelOf(trial),
        value: valueOf(trial),
        isMarked: trial.shards === report.recommendation.shards,
      })),
      format,
    );
  const charts = [
    chart('Memory', (trial) => trial.memoryBytes, formatBytes),
    chart('Time to read one shard', (trial) => trial.readShardMs, formatDuration),
    chart('Time for hlen', (trial) => trial.hlenMs, formatDuration),
    chart('Reads a second', (trial) => trial.reads.perSecond, formatCount),
    chart('Writes a second', (trial) => trial.writes.perSecond, formatCount),
    chart('Fields in the fullest shard', (trial) => trial.fullestShard, formatCount),
  ];
  return page(`Shard counts for a hash of ${plural(report.size, 'field')}`, [
    markup`<p>${verdictOf(report)}</p><div class="cards">${charts}</div>`,
    htmlTable(rowsOf(report)),
    notesOf(report).map((note) => markup`<p>${note}</p>`),
  ]);
}
