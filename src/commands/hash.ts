import { readAll, readAllOfPlain, readFields, readFieldsOfPlain } from '../collections/read-all';
import { HASH } from '../protocol/collection-types';
import type { Shape } from '../redis/replies';
import { collectionAt, type Command, type Commands } from './command';
import { onEachField, onField, onGroups, withIncrement } from './field-calls';
import { LISTED_FIELD_COMMANDS } from './listed-fields';
import { checkLongFloat, integerIn, wrongArity } from './parsing';
import { lengthCommand, randomCommand, scanCommand, type WholeRead, wholeRead } from './whole-calls';

const FIELDS_AND_VALUES = { firstAt: 1, width: 2, fieldAt: 0 };

/** HSET and HMSET, which differ only in their reply. */
function setFields(shape: Shape): Command {
  return {
    arity: -4,
    effect: 'grow',
    prepare(args, caller, name) {
      if (args.length % 2 === 0) wrongArity(name);
      return onGroups(collectionAt(caller, args[0]!, HASH), name, shape, args, FIELDS_AND_VALUES);
    },
  };
}

function onlyValues(read: WholeRead): WholeRead {
  return async (hash, limit) => {
    const fieldsAndValues = await read(hash, limit);
    return fieldsAndValues.filter((_, at) => at % 2 === 1);
  };
}

export const HASH_COMMANDS: Commands = {
  ...LISTED_FIELD_COMMANDS,
  HDEL: onEachField(HASH, 'integer', 'shrink'),
  HEXISTS: onField(HASH, 3, 'integer', ([value]) => Number(value !== null)),
  HGET: onField(HASH, 3, 'text', ([value]) => value),
  HGETALL: wholeRead(HASH, 'map', readAll, readAllOfPlain),
  HINCRBY: withIncrement(onField(HASH, 4, 'integer', 'grow'), 2, integerIn),
  HINCRBYFLOAT: withIncrement(onField(HASH, 4, 'text', 'grow'), 2, checkLongFloat),
  HKEYS: wholeRead(HASH, 'texts', readFields, readFieldsOfPlain),
  HLEN: lengthCommand(HASH),
  HMGET: onEachField(HASH, 'texts', (values) => values),
  HMSET: setFields('status'),
  HRANDFIELD: randomCommand(HASH, { word: 'WITHVALUES', shape: 'pairs' }),
  HSCAN: scanCommand(HASH),
  HSET: setFields('integer'),
  HSETNX: onField(HASH, 4, 'integer', 'grow'),
  HSTRLEN: onField(HASH, 3, 'integer', ([value]) => value?.length ?? 0),
  HVALS: wholeRead(HASH, 'texts', onlyValues(readAll), onlyValues(readAllOfPlain)),
};
