import { Collection } from '../collections/collection';
import { readTtl, removeKey, typeOfKey } from '../collections/life';
import { LiveKey } from '../collections/live-key';
import { Scan } from '../collections/scan';
import { store } from '../collections/store';
import { withEntries } from '../collections/timed-fields';
import { KIND_OF } from '../layout/kinds';
import { KeyNames } from '../layout/names';
import { StoredKey } from '../layout/stored-key';
import { type CollectionType, collectionType, HASH } from '../protocol/collection-types';
import { knowsFieldTtls } from '../protocol/field-ttls';
import { RELOAD } from '../protocol/lua';
import { isRefusal } from '../protocol/move';
import type { Bytes } from '../redis/bytes';
import type { Connection } from '../redis/connection';
import { defineScript } from '../redis/script';
import type { Caller, Command } from './command';
import { type NativeForm, nativeOr } from './native-if-small';
import { integerIn, isWord, refuse, syntaxError } from './parsing';

/**
 * Copies a key that is no collection, unless either key is sharded.
 * KEYS: 1 the source, 2 the destination.  ARGV: 1 and up, COPY's options.  Reply: COPY's, or a refusal.
 */
const copyUnlessSharded = defineScript(
  'grows',
  KIND_OF,
  `if kindOf(KEYS[1]) == 'sharded key' or kindOf(KEYS[2]) == 'sharded key' then
  return redis.error_reply('${RELOAD} the layout has changed')
end
return redis.pcall('COPY', KEYS[1], KEYS[2], unpack(ARGV))`,
);

interface Copy {
  readonly from: LiveKey;
  readonly to: Bytes;
  readonly replaces: boolean;
  /** The destination's database. Undefined if that is the source's too. */
  readonly database: number | undefined;
}

function copyIn([from, to, ...options]: Bytes[], { connection, onlyType }: Caller): Copy {
  let replaces = false;
  let database = connection.database;
  for (let at = 0; at < options.length; at++) {
    if (isWord(options[at], 'REPLACE')) {
      replaces = true;
    } else if (isWord(options[at], 'DB') && at + 1 < options.length) {
      at++;
      database = integerIn(options[at]);
    } else {
      syntaxError();
    }
  }
  const isElsewhere = database !== connection.database;
  if (from === to && !isElsewhere) refuse('source and destination objects are the same');
  return {
    from: new LiveKey(connection, from!, onlyType),
    to: to!,
    replaces,
    database: isElsewhere ? database : undefined,
  };
}

async function copyCollection(
  { from, replaces }: Copy,
  type: CollectionType,
  destination: Collection,
): Promise<number> {
  const { connection, name } = from;
  const source = new Collection(connection, name, type);
  const deadline = await readTtl(from, 'PEXPIRETIME');
  const hasEntries = type === HASH && (await knowsFieldTtls(new StoredKey(connection, name)));
  const fill: Parameters<typeof store>[1] = async (add) => {
    for await (const page of new Scan(source).pages()) {
      await add(hasEntries ? await withEntries(source, page) : page);
    }
  };
  const placing = { deadline: deadline >= 0 ? deadline : undefined, ifAbsent: !replaces };
  return Number((await store(destination, fill, { ...placing, hasEntries })) > 0);
}

/** Copies a key of any type, and resolves to COPY's reply. `there` is a connection to the destination's database. */
async function copyOver(caller: Caller, copy: Copy, there: Connection): Promise<number> {
  const { from, to, replaces, database } = copy;
  const destination = new LiveKey(there, to);
  for (;;) {
    const typeName = await typeOfKey(from);
    if (typeName === 'none' || (!replaces && (await typeOfKey(destination)) !== 'none')) return 0;
    const type = collectionType(typeName);
    if (type) return copyCollection(copy, type, new Collection(there, to, type, caller.creationFor(to)));
    const options = [
      ...(replaces ? ['REPLACE'] : []),
      ...(database === undefined ? [] : ['DB', String(database)]),
    ] as Bytes[];
    try {
      const keys = [from.name, to];
      if (database !== undefined) {
        return Number(await from.connection.call('COPY', from.name, to, ...options));
      }
      return Number(await from.connection.run(copyUnlessSharded, from.slot, keys, options));
    } catch (error) {
      if (!isRefusal(error)) throw error;
      if (!collectionType(await typeOfKey(from))) await removeKey(destination);
    }
  }
}

async function copyInSteps(caller: Caller, copy: Copy): Promise<number> {
  const { connection } = caller;
  const { database, from } = copy;
  if (database === undefined) return copyOver(caller, copy, connection);
  // A COPY of a key that never exists changes nothing, but gets the server's own error if there is no such database.
  const { absent } = new KeyNames(from.name);
  await connection.call('COPY', absent, absent, 'DB', database);
  const there = connection.duplicate(database);
  return copyOver(caller, copy, there).finally(() => there.close());
}

/** A collection is copied as a STORE command would store it. */
export const COPY: Command = {
  arity: -3,
  effect: 'grow',
  keys: () => [0, 1],
  prepare(args, caller, name) {
    const copy = copyIn(args, caller);
    const run = (): Promise<number> => copyInSteps(caller, copy);
    const namesDatabase = args.slice(2).some((option) => isWord(option, 'DB'));
    if (namesDatabase) return { shape: 'integer', run, beyondScripts: 'with DB' };
    // A typed wrapper must refuse a key of another type, which a native COPY would not do.
    if (caller.onlyType) return { shape: 'integer', run };
    const form: NativeForm = { name, args, keys: args.slice(0, 2), effect: 'grow', costsLike: 'union' };
    return nativeOr(caller, form, 'integer', run);
  },
};
