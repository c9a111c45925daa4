import type { Redis, RedisOptions } from 'ioredis';
import { fieldAt } from '../demo/online-users';
import { type Call, type Row, versus } from './compare';

/**
 * A call should take as many round trips as it does with raw ioredis. Over loopback the client's own work shows too,
 * and these are the least throughputs allowed there, as ratios against raw ioredis.
 */
export const FLOORS = {
  outsideKeys: 0.95,
  plainKey: 0.85,
  ttlOfPlainKey: 0.75,
  shardedThroughWrapper: 0.75,
  shardedThroughWithSharding: 0.7,
  shardedThroughWrapperManyInFlight: 1.5,
};

/** The floor of every case once there is a network's delay. */
export const FLOOR_WITH_DELAY = 0.95;

export const MANY_IN_FLIGHT = 64;

/** How many elements a big key has. */
export const SIZE = 300_000;

/** Scatters a counter over the elements of a big key. */
export function scattered(index: number): string {
  return fieldAt((index * 7919) % SIZE);
}

/** Makes a client for a case to be measured on. The section `delay` gives clients that go through its relay. */
export type Connect = (options?: RedisOptions) => Redis;

/** The same work through keyshard and through raw ioredis. */
export interface Case {
  readonly work: string;
  readonly floor: number;
  readonly inFlight: number;
  readonly ours: Call;
  readonly raw: Call;
  /** The raw call on a client with `enableAutoPipelining`. It is shown for comparison, and has no target. */
  readonly autoPipelined?: Call;
}

export function describeInFlight(inFlight: number): string {
  return inFlight === 1 ? 'one at a time' : `${inFlight} in flight`;
}

/** The two cases of a wrapper's call on a sharded key: one at a time, and many in flight. */
export function wrapperCases(
  connect: Connect,
  name: string,
  ours: Call,
  native: (redis: Redis, index: number) => unknown,
): Case[] {
  const rawClient = connect();
  const pipeliningClient = connect({ enableAutoPipelining: true });
  const raw: Call = (index) => native(rawClient, index);
  return [
    { work: `${name}, ${describeInFlight(1)}`, floor: FLOORS.shardedThroughWrapper, inFlight: 1, ours, raw },
    {
      work: `${name}, ${describeInFlight(MANY_IN_FLIGHT)}`,
      floor: FLOORS.shardedThroughWrapperManyInFlight,
      inFlight: MANY_IN_FLIGHT,
      ours,
      raw,
      autoPipelined: (index) => native(pipeliningClient, index),
    },
  ];
}

/** Measures each case against its floor. */
export async function* overLoopback(cases: Case[]): AsyncGenerator<Row> {
  for (const { work, floor, inFlight, ours, raw, autoPipelined } of cases) {
    yield await versus({ work, target: floor, inFlight, ours, theirs: raw });
    if (autoPipelined) {
      yield await versus({ work: `${work}, against auto-pipelining`, inFlight, ours, theirs: autoPipelined });
    }
  }
}
