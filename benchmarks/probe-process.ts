// An application's steady traffic: 2,000 calls a second on the key, and another client's 1,000 on another key.
// Calls go out on time whether or not earlier ones have returned, so a stall counts against all that it delays.
import { createHistogram, type RecordableHistogram } from 'node:perf_hooks';
import { fieldAt, firstValueAt } from '../demo/online-users';
import { ShardedHash } from '../src';
import { connectTo, type Site } from '../test/support/deployment';

export interface ProbeTask {
  site: Site;
  key: string;
  size: number;
}

const { site, key, size } = JSON.parse(process.argv[2]!) as ProbeTask;
const [hash, other] = [new ShardedHash(connectTo(site), key), connectTo(site)];
const micros = { onKey: createHistogram(), other: createHistogram() };
const startedAt = performance.now();
let sent = 0;

function timed(histogram: RecordableHistogram, call: () => Promise<unknown>): void {
  const before = performance.now();
  void call().then(() => histogram.record(Math.ceil((performance.now() - before) * 1000)));
}

setInterval(() => {
  for (; sent < performance.now() - startedAt; sent++) {
    const index = Math.floor(Math.random() * size);
    timed(micros.onKey, () => hash.hget(fieldAt(size - 1 - index)));
    timed(micros.onKey, () => hash.hset(fieldAt(index), firstValueAt(index)));
    timed(micros.other, () => other.get('another key'));
  }
}, 1);

process.on('disconnect', () => process.exit());
process.on('message', () => {
  process.send!({ onKey: micros.onKey.percentile(99) / 1000, other: micros.other.percentile(99) / 1000 });
  micros.onKey.reset();
  micros.other.reset();
});
