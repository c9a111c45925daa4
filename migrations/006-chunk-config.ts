import { chunkString } from 'keyshard';

export default chunkString({ key: 'config' });
