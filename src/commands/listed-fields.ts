import type { Collection } from '../collections/collection';
import { valuesOf } from '../collections/fields';
import { noteFieldTtls, typeOfKey } from '../collections/life';
import { LiveKey } from '../collections/live-key';
import type { Effect } from '../collections/placement';
import { bytesOf } from '../collections/read-all';
import { StoredKey } from '../layout/stored-key';
import { HASH } from '../protocol/collection-types';
import { BATCH_BYTES, BATCH_ELEMENTS } from '../redis/batches';
import type { Bytes } from '../redis/bytes';
import type { Keyword } from '../redis/command';
import type { Reply, Shape } from '../redis/replies';
import { type Call, type Caller, collectionAt, type Command, type Commands, nativeOnPlain } from './command';
import { type FieldList, onFieldList } from './field-calls';
import { isWord, syntaxError } from './parsing';
import { tryOut } from './trial';

// The hash commands of Redis 7.4 and Valkey 9 on, which list their fields after FIELDS and a count. Servers differ in
// the options that they take, and in their errors. So the options go with each batch as they were given.

const GIVING_A_TTL = ['EX', 'PX', 'EXAT', 'PXAT'];
/** The options of HSETEX that are conditions on all its fields, or on the key. No single shard can test them. */
const CONDITIONS = ['FNX', 'FXX', 'NX', 'XX'];

/** A call's list of fields, and its options on either side of that. */
interface Listing {
  readonly before: Bytes[];
  readonly items: Bytes[];
  readonly after: Bytes[];
  readonly width: number;
}

/** Undefined if the call has no list, or one that is too short. `args` start with the key. */
function listingIn(args: Bytes[], width: number): Listing | undefined {
  const at = args.findIndex((arg, index) => index > 0 && isWord(arg, 'FIELDS'));
  const count = args[at + 1] ?? '';
  const end = at + 2 + Number(count) * width;
  if (at < 0 || !/^[1-9]\d*$/.test(count) || end > args.length) return undefined;
  return { before: args.slice(1, at), items: args.slice(at + 2, end), after: args.slice(end), width };
}

function isAmong(word: Bytes, options: readonly string[]): boolean {
  return options.includes(word.toUpperCase());
}

function hasOption({ before, after }: Listing, ...options: string[]): boolean {
  return before.concat(after).some((word) => isAmong(word, options));
}

function fieldListOf({ before, items, after, width }: Listing): FieldList {
  const argsAround = (batch: Bytes[]): Bytes[] =>
    before.concat(['FIELDS', String(batch.length / width)] as Bytes[], batch, after);
  return { items, width, fieldAt: 0, argsAround };
}

/** Rejects with the server's own error if it does not take these arguments, or the key is of another type. */
async function checkWithServer(caller: Caller, name: Keyword, args: Bytes[]): Promise<void> {
  const { connection } = caller;
  const key = new LiveKey(connection, args[0]!);
  const type = await typeOfKey(key);
  // Whether a bad option or a wrong type is reported first depends on the command. So a key of another type gets the
  // real command, which cannot change it. That works for a sharded key too, since its fence is no hash.
  if (type === 'hash' || type === 'none') await tryOut(caller, name, args);
  else await connection.send(key.slot, name, args);
}

/**
 * The same call, which afterwards records in the key's manifest that a field has a TTL. A call that runs as a script
 * of the library does not need this, since the script reports such a TTL itself.
 */
function notingTtls(call: Call, { connection, name }: Collection): Call {
  const noting = async <Result>(running: Promise<Result>): Promise<Result> => {
    const result = await running;
    await noteFieldTtls(new StoredKey(connection, name));
    return result;
  };
  const { direct } = call;
  return {
    shape: call.shape,
    run: () => noting(call.run()),
    direct: direct && {
      key: direct.key,
      mayEmpty: true,
      isCompound: direct.isCompound,
      worksAt: () => true,
      send: (whereabouts) => noting(direct.send(whereabouts)),
    },
    get staging() {
      const staging = call.staging!;
      const stage: typeof staging.stage = async (whereabouts) => {
        const staged = await staging.stage(whereabouts);
        return { pieces: staged.pieces, finish: (replies) => noting(staged.finish(replies)) };
      };
      return { fields: staging.fields, stage };
    },
    get needsBatches() {
      return call.needsBatches;
    },
  };
}

async function conditionsHold(hash: Collection, listing: Listing): Promise<boolean> {
  if (hasOption(listing, 'NX', 'XX')) {
    const exists = (await typeOfKey(hash)) !== 'none';
    if (exists !== hasOption(listing, 'XX')) return false;
  }
  if (!hasOption(listing, 'FNX', 'FXX')) return true;
  const fields = listing.items.filter((_, at) => at % 2 === 0);
  const mustExist = hasOption(listing, 'FXX');
  return (await valuesOf(hash, fields)).every((value) => (value !== null) === mustExist);
}

function withoutConditions(listing: Listing): Listing {
  const others = (words: Bytes[]): Bytes[] => words.filter((word) => !isAmong(word, CONDITIONS));
  return { ...listing, before: others(listing.before), after: others(listing.after) };
}

/** Whether it is an HSETEX with a condition that one shard cannot test. */
function hasWideCondition(listing: Listing): boolean {
  const { items, width } = listing;
  return (
    width === 2 && (hasOption(listing, 'NX', 'XX') || (items.length > 2 && hasOption(listing, 'FNX', 'FXX')))
  );
}

interface Form {
  readonly arity: number;
  readonly shape: Shape;
  readonly effect: Effect;
  /** Each field comes with a value. */
  readonly hasValues?: boolean;
  /** It gives its fields a TTL whatever its options are. */
  readonly givesTtl?: boolean;
}

function listedFields({ arity, shape, effect, hasValues, givesTtl }: Form): Command {
  return {
    arity,
    effect,
    isRecent: true,
    prepare(args, caller, name) {
      const hash = collectionAt(caller, args[0]!, HASH);
      const listing = listingIn(args, hasValues ? 2 : 1);
      if (!listing) return { shape, run: () => checkWithServer(caller, name, args).then(syntaxError) };
      const callFor = (given: Listing): Call => {
        const call = onFieldList(hash, { name, effect }, shape, fieldListOf(given));
        return givesTtl || hasOption(given, ...GIVING_A_TTL) ? notingTtls(call, hash) : call;
      };
      const isConditional = hasWideCondition(listing);
      if (!isConditional && listing.after.length === 0) return callFor(listing);

      const run = async (): Promise<Reply> => {
        const firstGroup = listing.items.slice(0, listing.width);
        await checkWithServer(caller, name, [hash.name, ...fieldListOf(listing).argsAround(firstGroup)]);
        if (!isConditional) return callFor(listing).run();
        return (await conditionsHold(hash, listing)) ? callFor(withoutConditions(listing)).run() : 0;
      };
      const needsBatches =
        listing.items.length > BATCH_ELEMENTS * listing.width || bytesOf(args) > BATCH_BYTES;
      const direct = needsBatches || hash.creation ? undefined : nativeOnPlain(hash, name, args);
      return { shape, run, needsBatches, direct, destination: effect === 'grow' ? hash : undefined };
    },
  };
}

const SET_TTLS = listedFields({ arity: -6, shape: 'integers', effect: 'shrink', givesTtl: true });
const READ_TTLS = listedFields({ arity: -5, shape: 'integers', effect: 'read' });
const GET_AND_CHANGE = listedFields({ arity: -5, shape: 'texts', effect: 'shrink' });

export const LISTED_FIELD_COMMANDS: Commands = {
  HEXPIRE: SET_TTLS,
  HEXPIREAT: SET_TTLS,
  HEXPIRETIME: READ_TTLS,
  HGETDEL: GET_AND_CHANGE,
  HGETEX: GET_AND_CHANGE,
  HPERSIST: listedFields({ arity: -5, shape: 'integers', effect: 'shrink' }),
  HPEXPIRE: SET_TTLS,
  HPEXPIREAT: SET_TTLS,
  HPEXPIRETIME: READ_TTLS,
  HPTTL: READ_TTLS,
  HSETEX: listedFields({ arity: -6, shape: 'boolean', effect: 'grow', hasValues: true }),
  HTTL: READ_TTLS,
};
