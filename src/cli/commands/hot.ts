import { type Command, InvalidArgumentError } from 'commander';
import { findHotKeys, type HotKey, type HotReport } from '../../inspect/hot';
import { formatBytes, formatCount, formatDuration } from '../../quantities';
import { defineAction } from '../context';
import { parseCount } from '../flags';
import { orDash, show, table } from '../output';

interface Flags {
  monitor?: number;
  window?: number;
  maxRate?: number;
  top: number;
  rate?: number;
}

const COMMANDS_SHOWN = 10;

function parseSecondsAsMs(text: string): number {
  if (/^\d+(\.\d+)?$/.test(text) && Number(text) > 0) return Math.ceil(Number(text) * 1000);
  throw new InvalidArgumentError('It must be a number of seconds.');
}

function percent(share: number): string {
  return `${Math.round(share * 100)}%`;
}

/** The columns of figures. Each source gives only some, and a column with none is left out. */
const FIGURES = [
  { title: 'reads/s', field: 'readsPerSecond', format: formatCount },
  { title: 'writes/s', field: 'writesPerSecond', format: formatCount },
  { title: 'of its node', field: 'shareOfNode', format: percent },
  { title: 'of its CPU', field: 'shareOfCpu', format: percent },
  { title: 'traffic/s', field: 'bytesPerSecond', format: formatBytes },
  { title: 'LFU counter', field: 'lfuCounter', format: formatCount },
  { title: 'HotCache reads/s', field: 'cacheReadsPerSecond', format: formatCount },
] as const;

function noteOf({ isOverLimit, partOf }: HotKey): string {
  const notes: string[] = [];
  if (isOverLimit) notes.push('over the limit');
  if (partOf !== undefined) notes.push(`part of ${show(partOf)}`);
  return notes.join('; ');
}

function keyTable({ hotKeys }: HotReport): string[][] {
  const figures = FIGURES.filter(({ field }) => hotKeys.some((key) => key[field] !== undefined));
  const rows = hotKeys.map((key) => [
    show(key.key),
    key.node,
    ...figures.map(({ field, format }) => orDash(key[field], format)),
    noteOf(key),
  ]);
  return [['key', 'node', ...figures.map(({ title }) => title), ''], ...rows];
}

function nodeTable({ nodes }: HotReport): string[][] {
  const rows = nodes.map(({ address, opsPerSecond, share }) => [
    address,
    formatCount(opsPerSecond),
    percent(share),
  ]);
  return [['node', 'ops/s', 'share'], ...rows];
}

function commandTable({ commands }: HotReport): string[][] {
  const busiest = commands.slice(0, COMMANDS_SHOWN);
  const rows = busiest.map(({ name, perSecond, share, meanMicros }) => [
    name,
    formatCount(perSecond),
    percent(share),
    formatDuration(meanMicros / 1000),
  ]);
  return [['command', 'calls/s', 'share', 'mean server time'], ...rows];
}

/** A table under its title, or no lines at all if the table has only its header. */
function section(title: string, rows: string[][]): string[] {
  return rows.length > 1 ? [title, ...table(rows, '  '), ''] : [];
}

function describe(report: HotReport): string[] {
  const { sources, windowSeconds, notices } = report;
  const window = formatDuration(windowSeconds * 1000);
  return [
    ...section('Hottest keys', keyTable(report)),
    ...section(`Nodes, over ${window}`, nodeTable(report)),
    ...section(`Commands, over ${window}`, commandTable(report)),
    ...notices,
    sources.length > 0
      ? `Sources: ${sources.join(', ')}.`
      : 'No source could name a key, so this does not show that none is hot.',
  ];
}

export function addHot(program: Command): void {
  const command = program
    .command('hot')
    .description('find the hot keys on every primary')
    .option(
      '--monitor <seconds>',
      'sample MONITOR for this long, up to 30; it slows the server',
      parseSecondsAsMs,
    )
    .option(
      '--window <seconds>',
      'the window for the command mix, without --monitor (default: 2)',
      parseSecondsAsMs,
    )
    .option(
      '--max-rate <accesses/s>',
      'the limit for a key in the MONITOR sample (default: 1000)',
      parseCount,
    )
    .option('--top <n>', 'how many keys to show', parseCount, 10)
    .option('--rate <keys/s>', 'read LFU counters no faster than this on each node', parseCount);

  defineAction<Flags>(command, {}, async (context) => {
    const { monitor, window, maxRate, top, rate } = context.flags;
    const report = await findHotKeys(await context.connectAsApplication(), {
      monitorMs: monitor,
      windowMs: window,
      maxRate,
      top,
      rate,
      signal: context.signal,
    });
    context.result(report, describe(report));
    if (report.hotKeys.some(({ isOverLimit }) => isOverLimit)) process.exitCode = 1;
  });
}
