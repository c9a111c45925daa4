import type { Command } from 'commander';
import { Bench } from '../../bench/bench';
import { formatBytes, formatCount, plural } from '../../quantities';
import { defineAction } from '../context';
import { checkWritable, saveFile } from '../files';
import { parseCount, parseShards } from '../flags';
import { show, suggest } from '../output';
import { layoutName } from '../plan-text';
import { benchHtml, benchText } from '../reports/bench-report';

interface Flags {
  shards?: number[];
  size?: number;
  like?: string;
  valueBytes?: number;
  durationMs?: number;
  prefix?: string;
  allowStalls?: boolean;
  html?: string;
}

function describePlan({ scratchKey, size, counts, peakBytes }: Bench): string[] {
  const shardCounts = counts.slice(1).map(formatCount).join(' / ') || 'no';
  return [
    `Fill ${show(scratchKey)} with ${plural(size, 'field')}, as a plain key and then in ${shardCounts} shards.`,
    `That takes up to about ${formatBytes(peakBytes)}, and loads the server as hard as one client can.`,
    `It is removed afterwards. After a kill -9, remove it with ${suggest('delete', scratchKey, '--purge')}.`,
  ];
}

export function addBench(program: Command): void {
  const command = program
    .command('bench')
    .description('compare shard counts for a hash, by measuring scratch data')
    .option('--shards <n,n,...>', 'the counts to compare with the plain key', (text) =>
      text.split(',').map((count) => parseShards(count.trim())),
    )
    .option('--size <fields>', 'how many fields', parseCount)
    .option('--like <key>', "imitate this hash's size, fields and values")
    .option('--escaped', 'read \\xNN and \\\\ in that key as bytes')
    .option('--value-bytes <n>', 'the size of a value, without --like (default: 55)', parseCount)
    .option('--duration-ms <n>', 'how long each speed is measured (default: 1000)', parseCount)
    .option('--prefix <text>', 'the start of the scratch key (default: keyshard:bench:)')
    .option('--allow-stalls', 'time HGETALL and DEL even of a key so big that they stall the server')
    .option('--html <file>', 'also write a page with charts');

  defineAction<Flags>(command, { changesData: true }, async (context) => {
    const { shards, size, like, valueBytes, durationMs, prefix, allowStalls, html } = context.flags;
    await checkWritable(html);
    const options = {
      shards,
      size,
      like: like === undefined ? like : context.key(like),
      valueBytes,
      durationMs,
      prefix,
      allowStalls,
    };
    const bench = await Bench.prepare(await context.connect(), options);
    await context.confirm(describePlan(bench));
    const report = await bench.run({
      signal: context.signal,
      onTrial: (count) => context.display.onNotice(`Measuring ${layoutName(count)}.`),
    });
    context.result(report, benchText(report));
    if (html) await saveFile(html, benchHtml(report));
  });
}
