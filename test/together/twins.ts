import assert from 'node:assert/strict';
import type { Redis } from 'ioredis';
import { withSharding } from '../../src';
import { halfSplit, split } from '../support/data';
import type { Deployment } from '../support/deployment';

/** Names in one slot. Those that start with `SHARDED` are in `keys`, and each has a plain twin that starts with `PLAIN`. */
export const SHARDED = '{t}:sharded:';
export const PLAIN = '{t}:plain:';

export type Layout = (deployment: Deployment, key: string) => Promise<unknown>;

export const atRest: Layout = ({ redis }, key) => split(redis, key, 8, { together: true });
export const halfMoved: Layout = (deployment, key) => halfSplit(deployment, key, 8, { together: true });
export const halfResharded: Layout = async (deployment, key) => {
  await split(deployment.redis, key, 3, { together: true });
  await halfMoved(deployment, key);
};

export const LAYOUTS: [string, Layout][] = [
  ['at rest', atRest],
  ['during a split', halfMoved],
  ['during a resharding', halfResharded],
];

/** What to do with a client, given how the names of its keys start. */
export type Work = (client: Redis, start: string) => Promise<unknown>;

/** Runs the same work on sharded keys and on their plain twins, so that Redis is the judge. */
export class Twins {
  readonly raw: Redis;
  readonly client: Redis;

  constructor(private readonly deployment: Deployment) {
    this.raw = deployment.redis;
    this.client = withSharding(deployment.connect(), { keys: [`${SHARDED}*`] });
  }

  /** Fills both twins of `name`, and gives the sharded one its layout. */
  async make(name: string, layout: Layout, fill: (raw: Redis, key: string) => Promise<unknown>) {
    await Promise.all([fill(this.raw, SHARDED + name), fill(this.raw, PLAIN + name)]);
    await layout(this.deployment, SHARDED + name);
    assert.equal(await this.raw.type(SHARDED + name), 'string');
  }

  /** `tidy` takes out of both replies what Redis leaves open, such as the order of a set. */
  async agree(work: Work, tidy = (reply: any) => reply) {
    const expected = tidy(await work(this.raw, PLAIN));
    assert.deepEqual(tidy(await work(this.client, SHARDED)), expected, String(work));
    return expected;
  }
}

export const numbered = (count: number, start = 'm') => Array.from({ length: count }, (_, at) => start + at);

export const fillSet = (count: number) => (raw: Redis, key: string) => raw.sadd(key, numbered(count));

export const fillBoard =
  (count: number, scoreOf = (at: number) => at) =>
  (raw: Redis, key: string) =>
    raw.zadd(key, ...numbered(count).flatMap((member, at) => [scoreOf(at), member]));
