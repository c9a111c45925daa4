// One split in a process of its own, so that its time and its memory are its own.
import { splitKey, type SplitOptions } from '../src';
import { timeOf } from '../src/bench/load';
import { connectTo, type Site } from '../test/support/deployment';

export interface SplitTask extends Pick<SplitOptions, 'shards' | 'together' | 'oldCopy' | 'rehearseMs'> {
  key: string;
}

const { site, key, ...options } = JSON.parse(process.argv[2]!) as SplitTask & { site: Site };
void timeOf(() => splitKey(connectTo(site), key, options)).then((ms) =>
  process.send!({ ms, peakBytes: process.resourceUsage().maxRSS * 1024 }, () => process.exit()),
);
