import type { Operation } from '../collections/algebra';
import { fieldOf } from '../collections/placement';
import { popRandom } from '../collections/pop';
import { readAll, readAllOfPlain } from '../collections/read-all';
import { moveMember } from '../collections/move-member';
import { SET } from '../protocol/collection-types';
import type { Reply } from '../redis/replies';
import { type Algebra, countCall, readCall, storeCall } from './algebra-calls';
import { collectionAt, type Command, type Commands } from './command';
import { onEachField, onField } from './field-calls';
import { type NativeForm, nativeOr } from './native-if-small';
import { allKeys, atLeast, countedKeys, isWord, popCount, refuse, syntaxError } from './parsing';
import { checkPopSize, lengthCommand, popCall, randomCommand, scanCommand, wholeRead } from './whole-calls';

/** SUNION, SINTER and SDIFF. */
function combined(operation: Operation): Command {
  return {
    arity: -2,
    effect: 'read',
    keys: allKeys,
    prepare: (args, caller, name) => readCall(caller, name, args, { type: SET, operation, keys: args }),
  };
}

/** SUNIONSTORE, SINTERSTORE and SDIFFSTORE. */
function stored(operation: Operation): Command {
  return {
    arity: -3,
    effect: 'grow',
    keys: allKeys,
    prepare: (args, caller, name) =>
      storeCall(caller, name, args, { type: SET, operation, keys: args.slice(1) }),
  };
}

const SINTERCARD: Command = {
  arity: -3,
  effect: 'read',
  keys: countedKeys(0),
  prepare(args, caller, name) {
    const keyCount = atLeast(1, args[0], 'numkeys should be greater than 0');
    if (keyCount >= args.length) refuse("Number of keys can't be greater than number of args");
    let most = 0;
    for (let at = keyCount + 1; at < args.length; at += 2) {
      if (!isWord(args[at], 'LIMIT') || at + 1 === args.length) syntaxError();
      most = atLeast(0, args[at + 1], "LIMIT can't be negative");
    }
    const algebra: Algebra = { type: SET, operation: 'inter', keys: args.slice(1, keyCount + 1) };
    return countCall(caller, name, args, algebra, most);
  },
};

const SMOVE: Command = {
  arity: 4,
  effect: 'grow',
  keys: () => [0, 1],
  prepare(args, caller, name) {
    const keys = args.slice(0, 2);
    const from = collectionAt(caller, args[0]!, SET);
    const to = collectionAt(caller, args[1]!, SET);
    const inSteps = (): Promise<Reply> => moveMember(from, to, args[2]!);
    const form: NativeForm = { name, args, keys, effect: 'shrink', destination: { index: 1, type: SET } };
    return nativeOr(caller, form, 'integer', inSteps);
  },
};

const SPOP: Command = {
  arity: -2,
  effect: 'shrink',
  prepare(args, caller, name) {
    if (args.length > 2) syntaxError();
    const key = collectionAt(caller, args[0]!, SET);
    const hasCount = args.length === 2;
    const count = hasCount ? popCount(args[1]!) : 1;
    const inSteps = async (): Promise<Reply> => {
      await checkPopSize(key, count, caller);
      const popped = await popRandom(key, count);
      const members = popped.map(fieldOf);
      return hasCount ? members : (members[0] ?? null);
    };
    return popCall(caller, name, args, { key, count, shape: hasCount ? 'members' : 'text', inSteps });
  },
};

export const SET_COMMANDS: Commands = {
  SADD: onEachField(SET, 'integer', 'grow'),
  SCARD: lengthCommand(SET),
  SDIFF: combined('diff'),
  SDIFFSTORE: stored('diff'),
  SINTER: combined('inter'),
  SINTERCARD,
  SINTERSTORE: stored('inter'),
  SISMEMBER: onField(SET, 3, 'integer', ([value]) => Number(value !== null)),
  SMEMBERS: wholeRead(SET, 'members', readAll, readAllOfPlain),
  SMISMEMBER: onEachField(SET, 'integers', (values) => values.map((value) => Number(value !== null))),
  SMOVE,
  SPOP,
  SRANDMEMBER: randomCommand(SET),
  SREM: onEachField(SET, 'integer', 'shrink'),
  SSCAN: scanCommand(SET),
  SUNION: combined('union'),
  SUNIONSTORE: stored('union'),
};
