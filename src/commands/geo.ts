import { metersBetween, positionsOf } from '../collections/sorted/geo';
import { SORTED_SET } from '../protocol/collection-types';
import { METERS_IN, MOST_LATITUDE } from '../protocol/together/geo';
import type { Bytes } from '../redis/bytes';
import type { Reply } from '../redis/replies';
import { collectionAt, type Command, type Commands, nativeOnPlain } from './command';
import { onEachField, onGroups } from './field-calls';
import { SEARCH_COMMANDS } from './geo-search';
import { floatIn, refuse, syntaxError } from './parsing';

// A GEO set is a sorted set whose scores stand for positions.

const GEOADD_FLAGS: ReadonlySet<string> = new Set(['NX', 'XX', 'CH']);

/** A number as C's `%f` prints it, which is how Redis quotes a bad position. */
function withSixDecimals(number: number): string {
  return number.toFixed(6).replace('Infinity', 'inf');
}

function checkPosition(longitudeText: Bytes, latitudeText: Bytes): void {
  const longitude = floatIn(longitudeText);
  const latitude = floatIn(latitudeText);
  if (Math.abs(longitude) <= 180 && Math.abs(latitude) <= MOST_LATITUDE) return;
  refuse(`invalid longitude,latitude pair ${withSixDecimals(longitude)},${withSixDecimals(latitude)}`);
}

const GEOADD: Command = {
  arity: -5,
  effect: 'grow',
  prepare(args, caller, name) {
    const firstAt = args.findIndex((arg, at) => at > 0 && !GEOADD_FLAGS.has(arg.toUpperCase()));
    const flags = args.slice(1, firstAt).map((flag) => flag.toUpperCase());
    const isContradictory = flags.includes('NX') && flags.includes('XX');
    if (firstAt < 0 || (args.length - firstAt) % 3 !== 0 || isContradictory) syntaxError();
    // Every position is checked here, since Redis would refuse only the batch with the bad one and apply the others.
    for (let at = firstAt; at < args.length; at += 3) checkPosition(args[at]!, args[at + 1]!);
    const key = collectionAt(caller, args[0]!, SORTED_SET);
    return onGroups(key, name, 'integer', args, { firstAt, width: 3, fieldAt: 2 });
  },
};

const GEODIST: Command = {
  arity: -4,
  effect: 'read',
  prepare(args, caller, name) {
    if (args.length > 4) syntaxError();
    const unit = args[3]?.toLowerCase() ?? 'm';
    if (!Object.hasOwn(METERS_IN, unit)) refuse('unsupported unit provided. please use M, KM, FT, MI');
    const key = collectionAt(caller, args[0]!, SORTED_SET);
    const run = async (): Promise<Reply> => {
      const [one, other] = await positionsOf(key, args.slice(1, 3));
      return one && other ? ((metersBetween(one, other) / METERS_IN[unit]!).toFixed(4) as Bytes) : null;
    };
    return { shape: 'text', direct: nativeOnPlain(key, name, args), run };
  },
};

export const GEO_COMMANDS: Commands = {
  ...SEARCH_COMMANDS,
  GEOADD,
  GEODIST,
  GEOHASH: onEachField(SORTED_SET, 'texts', 'read', -2),
  GEOPOS: onEachField(SORTED_SET, 'positions', 'read', -2),
};
