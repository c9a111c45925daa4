import * as v6 from 'ioredis';
import * as v5 from 'ioredis5';
import * as v60 from 'ioredis60';
import * as valkey from 'iovalkey';
import { NODE_REDIS, RESP_TYPES } from './node-redis';

const EVERYTHING = { keyPrefix: '{app}:', stringNumbers: true, enableAutoPipelining: true };

/** The copies of ioredis and of its fork, and the options, that the contract suites run under. */
export const CLIENTS: [string, any, Record<string, any>][] = [
  ['ioredis 5', v5, {}],
  ['ioredis 5, prefix', v5, { keyPrefix: 'a{}b{c}用:' }],
  ['ioredis 5, all options', v5, EVERYTHING],
  ['ioredis 6.0, all options', v60, { ...EVERYTHING, replyMapping: 'resp3' }],
  ['ioredis 6', v6, {}],
  ['ioredis 6, RESP2', v6, { protocol: 2, keyPrefix: 'p:' }],
  ['ioredis 6, RESP3 shapes', v6, { replyMapping: 'resp3' }],
  ['ioredis 6, all options', v6, { ...EVERYTHING, replyMapping: 'resp3' }],
  ['iovalkey', valkey, {}],
  ['iovalkey, all options', valkey, EVERYTHING],
];

const { BLOB_STRING, SIMPLE_STRING, NUMBER, DOUBLE, MAP, SET } = RESP_TYPES;
const BUFFERS = { [BLOB_STRING]: Buffer };
const EVERY_MAPPING = {
  ...BUFFERS,
  [SIMPLE_STRING]: Buffer,
  [NUMBER]: String,
  [DOUBLE]: String,
  [MAP]: Map,
  [SET]: Set,
};
const ODD_MAPPING = { [SIMPLE_STRING]: Buffer, [NUMBER]: String, [MAP]: Array };

/** The same for node-redis. Version 5 speaks RESP2 unless it is told otherwise, and version 6 RESP3. */
export const NODE_REDIS_CLIENTS: [string, any, Record<string, any>][] = [
  ['node-redis 5', NODE_REDIS.oldest, {}],
  [
    'node-redis 5, RESP3, every mapping',
    NODE_REDIS.oldest,
    { RESP: 3, commandOptions: { typeMapping: EVERY_MAPPING } },
  ],
  ['node-redis 6', NODE_REDIS.newest, {}],
  ['node-redis 6, RESP2, Buffers', NODE_REDIS.newest, { RESP: 2, commandOptions: { typeMapping: BUFFERS } }],
  [
    'node-redis 6, prefix, odd mapping',
    NODE_REDIS.newest,
    { keyPrefix: '{app}用:', commandOptions: { typeMapping: ODD_MAPPING } },
  ],
];
