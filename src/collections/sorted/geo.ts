import type { LuaCommand } from '../../protocol/lua';
import { DISTANCE_SCORES, EARTH_RADIUS_METERS, HITS } from '../../protocol/together/geo';
import { luaOf } from '../../protocol/together/module';
import { KeyNames } from '../../layout/names';
import { inBatchesByCount } from '../../redis/batches';
import type { Bytes } from '../../redis/bytes';
import type { Arg } from '../../redis/command';
import { fanOut } from '../../redis/fan-out';
import { defineScript } from '../../redis/script';
import type { ReadMemory } from '../../redis/transport';
import type { Collection } from '../collection';
import { forEachInSlices, sortInSlices } from '../in-slices';
import { onFields } from '../fields';
import type { Element, Placement } from '../placement';
import { scoreText } from './scores';

// Searches a GEO set part by part. protocol/together/geo.ts says what a hit is, and how hits are ordered.

/** A longitude and a latitude, as Redis gives them. */
export type Position = [longitude: Bytes, latitude: Bytes];

export interface Hit {
  readonly member: Bytes;
  /** In the unit of the search, as Redis gives it. */
  readonly distance: Bytes;
  readonly score: number;
  readonly position: Position;
  readonly cell: number;
  readonly meters: number;
}

export interface Search {
  /** The centre and the shape, as GEOSEARCH takes them. */
  readonly area: Arg[];
  readonly order: 'ASC' | 'DESC' | undefined;
  readonly count: number | undefined;
  /** Any `count` hits will do, and not only the nearest. */
  readonly isAny: boolean;
}

/** What a hit's distance and position take in memory. */
const BYTES_BESIDE_A_MEMBER = 200;
/** A search can take long in each part, so few run at once. */
const PARTS_IN_FLIGHT = 8;

/** Arguments: a search's area, and perhaps its COUNT.  Reply: its hits. */
const GEO_HITS: LuaCommand = {
  onlyReads: true,
  inLibrary: 'GEOHITS',
  lua: `${luaOf([HITS])}
local function own(key, ...) return addHits({}, key, searchIn({ ... }, 1)) end`,
};

/**
 * Has the server work out the distances of some hits.
 * KEYS: 1 a key that exists only during the script.
 * ARGV: 1 a count n, 2 to n + 1 a search's area, and then a score and a member for each hit.
 * Reply: what STOREDIST would store for each hit.
 */
const scoreByDistance = defineScript(
  'grows',
  luaOf([DISTANCE_SCORES]),
  'return distanceScores(KEYS[1], { unpack(ARGV, 2, ARGV[1] + 1) }, { unpack(ARGV, ARGV[1] + 2) })',
);

/** Each member's position, or null. */
export async function positionsOf(set: Collection, members: Bytes[]): Promise<(Position | null)[]> {
  const positions = new Array<Position | null>(members.length);
  const onReply = (reply: (Position | null)[], indexes: number[]): void => {
    for (const [at, index] of indexes.entries()) {
      positions[index] = (reply[at]?.map(scoreText) as Position) ?? null;
    }
  };
  await onFields(set, { name: 'GEOPOS', effect: 'read' }, { fields: members, onReply });
  return positions;
}

/**
 * The position of the member that a search starts from. Undefined if the set is empty. If the set has elements but
 * lacks the member, it rejects as Redis would.
 */
export async function centreAt(set: Collection, member: Bytes): Promise<Position | undefined> {
  const [position] = await positionsOf(set, [member]);
  if (position) return position;
  // Searching from the missing member in a part that has elements gives the error in the server's own words.
  await set.runWhole('read', async (placement) => {
    for (let part = 0; part < placement.parts; part++) {
      await placement.query(part, 'GEOSEARCH', ['FROMMEMBER', member, 'BYRADIUS', 0, 'M']);
    }
  });
  return undefined;
}

/** The distance along a great circle of the sphere that Redis takes the Earth for. */
export function metersBetween(one: Position, other: Position): number {
  const inRadians = (degrees: Bytes): number => Number(degrees) * (Math.PI / 180);
  const across = Math.sin((inRadians(other[0]) - inRadians(one[0])) / 2);
  const up = Math.sin((inRadians(other[1]) - inRadians(one[1])) / 2);
  const narrowing = Math.cos(inRadians(one[1])) * Math.cos(inRadians(other[1]));
  return 2 * EARTH_RADIUS_METERS * Math.asin(Math.sqrt(up * up + narrowing * across * across));
}

type HitReply = [
  member: Bytes,
  distance: Bytes,
  score: number,
  position: Position,
  cell: number,
  meters: Bytes,
];

function hitOf([member, distance, score, position, cell, meters]: HitReply): Hit {
  return { member, distance, score: Number(score), position, cell: Number(cell), meters: Number(meters) };
}

/** Searches one part. If the part may be out of date, a hit whose member has since moved or gone is left out. */
async function hitsOfPart(placement: Placement, part: number, search: Search): Promise<Hit[]> {
  const { area, order, count, isAny } = search;
  const mayBeStale = placement.mayBeStale(part);
  const limit: Arg[] = count === undefined || mayBeStale ? [] : ['COUNT', count, isAny ? 'ANY' : order!];
  const hits = (await placement.query<HitReply[]>(part, GEO_HITS, [...area, ...limit])).map(hitOf);
  if (!mayBeStale) return hits;
  const scores = new Map(await placement.current(hits.flatMap(({ member, distance }) => [member, distance])));
  return hits.filter(({ member, score }) => Math.trunc(Number(scores.get(member))) === score);
}

function compareAsListed(a: Hit, b: Hit): number {
  return a.cell - b.cell || a.score - b.score || (a.member < b.member ? -1 : 1);
}

/** The hits of a search, in Redis's order. */
export function findHits(set: Collection, search: Search, memory?: ReadMemory): Promise<Hit[]> {
  const { order, count, isAny } = search;
  return set.runWhole('read', async (placement) => {
    const found = new Map<Bytes, Hit>();
    let bytes = 0;
    let hitCount = 0;
    const searchPart = async (part: number): Promise<Hit[]> => {
      const hits = await hitsOfPart(placement, part, search);
      hitCount += hits.length;
      for (const { member } of hits) bytes += member.length + BYTES_BESIDE_A_MEMBER;
      await memory?.reserve(hitCount, bytes);
      return hits;
    };
    const searchParts = async (first: number, end: number): Promise<void> => {
      const lists = await fanOut(end - first, (at) => searchPart(first + at), PARTS_IN_FLIGHT);
      for (const list of lists) await forEachInSlices(list, (hit) => found.set(hit.member, hit));
    };
    const { shrinkingParts = 0, parts } = placement;
    await searchParts(0, shrinkingParts);
    await searchParts(shrinkingParts, parts);

    const listed = await sortInSlices([...found.values()], compareAsListed);
    const hits = listed.slice(0, isAny ? count : undefined);
    const sign = order === 'DESC' ? -1 : 1;
    const inOrder = order ? await sortInSlices(hits, (a, b) => sign * (a.meters - b.meters)) : hits;
    return inOrder.slice(0, count);
  });
}

/** The hits in batches, each with its distance as its score. */
export async function* byDistance(
  { connection, name }: Collection,
  { area }: Search,
  hits: Hit[],
): AsyncGenerator<Element[]> {
  const names = new KeyNames(name);
  for (const batch of inBatchesByCount(hits)) {
    const args = [area.length, ...area, ...batch.flatMap(({ score, member }) => [score, member])];
    const scores = await connection.run<Bytes[]>(scoreByDistance, names.slot, [names.scratch], args);
    yield batch.map(({ member }, at) => [member, scores[at]!]);
  }
}
