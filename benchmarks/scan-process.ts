import { scanKeys } from '../src';
import { connectTo, type Site } from '../test/support/deployment';

void scanKeys(connectTo(JSON.parse(process.argv[2]!) as Site)).then(({ keysScanned }) =>
  process.send!({ keysScanned, peakBytes: process.resourceUsage().maxRSS * 1024 }, () => process.exit()),
);
